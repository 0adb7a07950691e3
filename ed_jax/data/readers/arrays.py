"""Brings arrays, as users save them, into one form, or says what is ambiguous."""

import itertools
from collections.abc import Sequence

import numpy as np

from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import _targets
from ed_jax.data._classes import outputs_for

_CHANNELS = (1, 3, 4)
_MAX_CLASSES = 1_000_000


def check_pair(
    inputs: np.ndarray, labels: np.ndarray, where: str, layout: str = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs `[n, features]` or `[n, height, width, channels]`, and labels `[n]`."""
    if inputs.dtype.kind not in "biuf" or inputs.ndim not in (2, 3, 4) or not inputs.size:
        raise InputError(
            f"{where}: the inputs are {inputs.dtype}{list(inputs.shape)}; they must be numbers, "
            "as [n, height, width, channels], [n, height, width] or [n, features]."
        )
    labels = _flat_labels(labels, len(inputs), where)
    if len(labels) != len(inputs):
        raise InputError(
            f"{where}: {len(inputs)} inputs but {len(labels)} labels; they must match."
        )
    if inputs.dtype.kind == "f":
        finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
        if not finite.all():
            raise InputError(
                f"{where}: input {finite.argmin()} holds NaN or infinite values "
                f"({(~finite).sum()} in all do); mend or remove them."
            )
    return _channels_last(inputs, where, layout), labels


def _channels_last(inputs: np.ndarray, where: str, layout: str) -> np.ndarray:
    check_choice("data.layout", layout, ("auto", "NHWC", "NCHW"))
    if inputs.ndim < 4:
        return inputs[..., None] if inputs.ndim == 3 else inputs
    if layout == "auto":
        first, last = inputs.shape[1] in _CHANNELS, inputs.shape[3] in _CHANNELS
        if first == last:
            raise InputError(
                f"{where}: cannot tell which axis of {list(inputs.shape)} holds the channels; "
                "set data.layout to NHWC or NCHW."
            )
        layout = "NCHW" if first else "NHWC"
    return inputs.transpose(0, 2, 3, 1) if layout == "NCHW" else inputs


def _flat_labels(labels: np.ndarray, count: int, where: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape in ((count, 1), (1, count)):
        return labels.ravel()
    rows = labels.ndim == 2 and labels.dtype.kind in "biuf"
    if rows and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    if labels.ndim != 1 or labels.dtype.kind in "cV":
        raise InputError(
            f"{where}: the labels have shape {list(labels.shape)}; give one class for each "
            "example, as [n], [n, 1] or one-hot rows. Or set task=regression or task=multilabel."
        )
    return labels


def unify_inputs(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...] = ()
) -> list[np.ndarray]:
    """Images become uint8 where that loses nothing, and otherwise float32 with white at 1.

    Rows of features are not pixels, and keep their values.
    """
    for shard, where in zip(shards, wheres, strict=True):
        if shard.shape[1:] != shards[0].shape[1:]:
            raise InputError(
                f"{where} has inputs of shape {list(shard.shape[1:])}, but {wheres[0]} has "
                f"{list(shards[0].shape[1:])}; all must be alike."
            )
    if shards[0].ndim == 2:
        return [shard.astype(np.float32) for shard in shards]
    if not pixel_range and all(shard.dtype == np.uint8 for shard in shards):
        return list(shards)
    scaled = []
    for shard, (black, white) in zip(shards, _ranges(shards, wheres, pixel_range), strict=True):
        scaled.append((shard.astype(np.float32) - black) / (white - black))
    # The tolerance is float16's rounding, in units of 1/255.
    if all(np.abs(255 * x - np.clip(np.round(255 * x), 0, 255)).max() < 0.07 for x in scaled):
        return [np.round(255 * x).astype(np.uint8) for x in scaled]
    return scaled


def _ranges(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...]
) -> list[tuple[float, ...]]:
    """The values of black and white in each shard."""
    if pixel_range:
        if len(pixel_range) != 2 or not pixel_range[0] < pixel_range[1]:
            raise InputError(f"data.pixel_range must be (black, white), not {pixel_range}.")
        return [pixel_range] * len(shards)
    ranges: list[tuple[float, ...]] = []
    for shard, where in zip(shards, wheres, strict=True):
        low, high = float(shard.min()), float(shard.max())
        if shard.dtype.kind in "bf" and low >= 0 and high <= 1 + 1e-6:
            ranges.append((0, 1))
        elif low >= 0 and high <= 255 and (shard == np.round(shard)).all():
            ranges.append((0, 255))
        else:
            raise InputError(
                f"{where}: pixels run from {low:.4g} to {high:.4g}, which is neither 0..1 nor "
                "whole numbers in 0..255. Set data.pixel_range to the values of black and white, "
                'such as "(-1,1)".'
            )
    return ranges


def unify_labels(
    shards: Sequence[np.ndarray], wheres: Sequence[str], num_classes: int = 0
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Returns int32 labels and the class names. Words are numbered alphabetically."""
    if any(shard.dtype.kind in "USMm" for shard in shards):
        words = [np.char.strip(_text(shard)) for shard in shards]
        for shard, where in zip(words, wheres, strict=True):
            _targets.refuse_marks(shard, where)
        names = np.unique(np.concatenate(words))
        if not np.char.isdecimal(names).all():
            numbers = [np.searchsorted(names, shard).astype(np.int32) for shard in words]
            return numbers, tuple(names.tolist())
        shards = [shard.astype(float) for shard in words]
    limit = num_classes or _MAX_CLASSES
    if not num_classes and np.isfinite(everything := np.concatenate(shards).astype(float)).all():
        _targets.refuse_measurements(everything, wheres[0])
    for shard, where in zip(shards, wheres, strict=True):
        values = shard.astype(float)
        bad = ~((values >= 0) & (values < limit) & (values == np.round(values)))
        if bad.any():
            raise InputError(
                f"{where}: label {shard[bad.argmax()]} of example {bad.argmax()} is out of range; "
                f"labels must be whole numbers in 0..{limit - 1}. Mend it, or set "
                "data.num_classes or task=regression."
            )
    count = max(int(shard.max()) for shard in shards) + 1
    return [shard.astype(np.int32) for shard in shards], tuple(map(str, range(count)))


def _as_in_training(
    shards: Sequence[np.ndarray], wheres: Sequence[str], trained: Sequence[bool]
) -> list[np.ndarray]:
    """Spells held-out words as the training shards do, and refuses any that those lack."""
    if not any(trained) or not all(shard.dtype.kind in "US" for shard in shards):
        return list(shards)
    words = [np.char.strip(_text(shard)) for shard in shards]
    names = np.unique(np.concatenate(list(itertools.compress(words, trained))))
    for i in range(len(words)) if not np.char.isdecimal(names).all() else ():
        _targets.refuse_marks(words[i], wheres[i])
        own, rows = np.unique(words[i], return_inverse=True)
        numbers = outputs_for(own.tolist(), names.tolist(), by_number=False)
        if None in numbers:
            raise InputError(
                f"{wheres[i]}: the training split has no label {str(own[numbers.index(None)])!r}; "
                "mend or remove those examples."
            )
        words[i] = names[np.array(numbers)][rows]
    return words


def _text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8", "replace")
    return labels.astype(str)
