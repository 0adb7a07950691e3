"""Encodes all splits with what is learnt from the training split alone: categories and scales."""

from typing import Any

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.sources import ArraySource, Catalog, Source
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import MAX_READ, Scaling, labels_of, scaled


def encode_splits(
    catalog: Catalog, splits: dict[str, Source], spec: DataSpec
) -> tuple[dict[str, Source], dict[str, Any], list[str]]:
    """Encodes a table's columns, and standardises features and regression targets.

    The encoding is learnt from the first of the splits, unless `spec.encoding` holds a run's.

    Returns:
      The encoded splits, their `Dataset.encoding`, and notes for the user.
    """
    _check_same_form_as_run(catalog, spec)
    encoding: dict[str, Any] = {}
    notes: list[str] = []
    if catalog.encode:
        splits, encoding, notes = catalog.encode(splits)

    train = next(iter(splits.values()))
    if not isinstance(train, ArraySource):
        train = sources.sample(train, MAX_READ)
    input_scaling = _stored_input_scaling(catalog, spec, train)
    target_scaling = _target_scaling(spec, train)
    already_encoded = catalog.encode or spec.encoding
    if spec.standardize and not already_encoded and _holds_features(train):
        input_scaling = _fit_input_scaling(train)
        notes = ["The features are standardised."]

    if input_scaling:
        encoding["inputs"] = input_scaling._asdict()
    if target_scaling:
        encoding["targets"] = target_scaling._asdict()
    encoded = {name: scaled(split, input_scaling, target_scaling) for name, split in splits.items()}
    return encoded, encoding, notes


def _check_same_form_as_run(catalog: Catalog, spec: DataSpec) -> None:
    """Refuses to mix tables and arrays across a stored run, as they encode features differently."""
    if not spec.encoding:
        return
    is_table = bool(catalog.encode) and not spec.tokenizer
    trained_on_table = "columns" in spec.stored
    if is_table == trained_on_table:
        return
    if is_table:
        mismatch = "is a table, and the model was not trained on a table's file"
    else:
        mismatch = "is no table, and the model was trained on a table's file"
    raise InputError(f"{catalog.origin} {mismatch}; give data in the form that it was.")


def _stored_input_scaling(catalog: Catalog, spec: DataSpec, train: Source) -> Scaling | None:
    """Returns a stored run's scaling of the features, if it has one, and checks that it fits."""
    scaling = Scaling.stored(spec.stored, "inputs")
    if scaling and np.shape(train[0][0]) != (len(scaling.mean),):
        raise InputError(
            f"The model takes {len(scaling.mean)} features, but {catalog.origin} has inputs of "
            f"shape {list(np.shape(train[0][0]))}; use data like that it was trained on."
        )
    return scaling


def _target_scaling(spec: DataSpec, train: Source) -> Scaling | None:
    """Returns a stored run's scaling of the targets, or for a regression a new one if none fits."""
    stored = Scaling.stored(spec.stored, "targets")
    if spec.task != "regression":
        return stored
    if stored and np.shape(train[0][1]) == (len(stored.mean),):
        return stored
    return Scaling.of(labels_of(train))


def _holds_features(source: Source) -> bool:
    first_input = source[0][0]
    return isinstance(first_input, np.ndarray) and first_input.ndim == 1


def _fit_input_scaling(train: Source) -> Scaling:
    if isinstance(train, ArraySource):
        rows = train.inputs
    else:
        rows = np.stack([np.asarray(train[i][0]) for i in range(len(train))])
    # The scaling is applied to narrowed rows, so its final numbers are taken from those.
    narrowed = Scaling.of(rows).narrowed(rows)
    return Scaling.of(narrowed)
