"""Holds splits out of a catalog, and encodes them by the training split."""

import json
import re
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.sources import ArraySource, Catalog, Source, few
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import MAX_READ, Scaling, labels_of, scaled, stratified


def make_splits(catalog: Catalog, spec: DataSpec) -> tuple[dict[str, Source], tuple[str, ...]]:
    """Opens the named splits, and holds out of training those that the data lacks."""
    notes = []
    train = open_split(catalog, spec.train_split, "train_split")
    test_name = spec.test_split
    held_out_names = ("test", "validation")
    if test_name in held_out_names and test_name not in catalog.splits:
        test_name = next((name for name in held_out_names if name in catalog.splits), "")
        notes.append(f"The data has no {spec.test_split} split.")
        if test_name:
            notes.append(f"Its {test_name} split is the test set.")
    if test_name:
        test = open_split(catalog, test_name, "test_split")
    else:
        train, test = _hold_out(train, spec, "test_fraction")
        notes.append(f"{len(test):,} examples are held out of training to test on.")

    held_out = {"test": test}
    taken = any(name.startswith("val") for name in (test_name, spec.train_split))
    if spec.validation_split or ("validation" in catalog.splits and not taken):
        name = spec.validation_split or "validation"
        held_out = {"validation": open_split(catalog, name, "validation_split"), **held_out}
    elif spec.validation_fraction:
        train, validation = _hold_out(train, spec, "validation_fraction")
        held_out = {"validation": validation, **held_out}
    own = spec.validation_split or ("" if taken else "validation")
    names = [name.partition("[")[0].strip() for name in (spec.train_split, test_name, own)]
    used = {*names, *map(sources.standard_split_name, names)}
    if unused := [name for name in catalog.splits if name not in used]:
        notes.append(f"Splits that are not used: {few(unused)}. data.test_split can name one.")
    if len(train) < 2:
        raise InputError(f"The training split of {catalog.origin} has 1 example; it needs two.")
    return {"train": sources.sample(train, spec.train_examples), **held_out}, tuple(notes)


def _hold_out(source: Source, spec: DataSpec, key: str) -> tuple[Source, Source]:
    fraction = getattr(spec, key)
    count = max(round(fraction * len(source)), 1)
    if len(source) - count < 2:
        raise InputError(
            f"{len(source)} examples are too few to hold out data.{key}={fraction:g} and train "
            "on the rest; add data, or lower it."
        )
    held = sources.fixed_order(len(source))[-count:]
    if spec.stratify and (len(source) <= MAX_READ or isinstance(source, ArraySource)):
        held = stratified(labels_of(source), count)
    kept, held = np.delete(np.arange(len(source)), held), np.sort(held)
    return sources.select(source, kept), sources.select(source, held)


def open_split(catalog: Catalog, text: str, key: str) -> Source:
    """Opens `name`, or a slice of it in TFDS's notation: `name[:500]`, `name[90%:]`."""
    match = re.fullmatch(r"([^\[]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", text.strip())
    name = match and match[1]
    if name and name not in catalog.splits:
        name = sources.standard_split_name(name)
    if not match or name not in catalog.splits:
        raise InputError(
            f"data.{key} is {text!r}, but {catalog.origin} has the splits "
            f"{', '.join(catalog.splits)}. Name one, or a slice such as train[:80%]."
        )
    source = catalog.open(str(name))
    if match[2] or match[3]:
        size = len(source)
        start, stop = (
            None if end is None else round(int(end[:-1]) * size / 100) if "%" in end else int(end)
            for end in (match[2], match[3])
        )
        source = sources.select(source, np.arange(size)[start:stop])
    if not len(source):
        raise InputError(f"data.{key}={text!r} holds no examples; choose another split or slice.")
    return source


def encode_splits(
    catalog: Catalog, splits: dict[str, Source], spec: DataSpec
) -> tuple[dict[str, Source], dict[str, Any], list[str]]:
    """Applies whatever must be learnt from the training split alone."""
    stored = json.loads(spec.encoding or "{}")
    table = bool(catalog.encode) and not spec.tokenizer
    if spec.encoding and table != ("columns" in stored):  # Their features are encoded otherwise.
        raise InputError(
            f"{catalog.origin} is {'a' if table else 'no'} table, and the model was "
            f"{'not ' * table}trained on a table's file; give data in the form that it was."
        )
    splits, encoding, notes = catalog.encode(splits, stored) if catalog.encode else (splits, {}, [])
    train: Any = next(iter(splits.values()))
    whole = isinstance(train, ArraySource)
    train = train if whole else sources.sample(train, MAX_READ)
    inputs, targets = (Scaling.stored(stored, name) for name in ("inputs", "targets"))
    if spec.task == "regression":
        targets = targets or Scaling.of(labels_of(train))
    if spec.standardize and not (catalog.encode or spec.encoding) and _are_features(train[0][0]):
        rows = train.inputs if whole else np.stack([train[i][0] for i in range(len(train))])
        inputs, notes = Scaling.of(rows), ["The features are standardised."]
    scalings = {"inputs": inputs, "targets": targets}
    encoding |= {name: scaling._asdict() for name, scaling in scalings.items() if scaling}
    return {k: scaled(x, inputs, targets) for k, x in splits.items()}, encoding, notes


def _are_features(example: Any) -> bool:
    return isinstance(example, np.ndarray) and example.ndim == 1
