"""`.npz` files as users save them, and how data is split."""

import os

import numpy as np
import pytest

from ed_jax import InputError
from ed_jax.data.datasets import load_dataset
from ed_jax.data.spec import DataSpec

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (40, 6, 8, 3), np.uint8)
Y = np.arange(40) % 4


def load(tmp_path, arrays, name="data.npz", **spec):
    np.savez(tmp_path / name, **arrays)
    return load_dataset(DataSpec(path=str(tmp_path / name), **spec))


def assert_same_data(first, second):
    assert first.splits.keys() == second.splits.keys() and first.fingerprint == second.fingerprint
    for name, source in first.splits.items():
        np.testing.assert_array_equal(source.inputs, second.splits[name].inputs, strict=True)
        np.testing.assert_array_equal(source.labels, second.splits[name].labels)


SAVED = {
    "NCHW": dict(images=X.transpose(0, 3, 1, 2), labels=Y),
    "unit floats": dict(images=X / 255, labels=Y),
    "half floats": dict(images=(X / 255).astype(np.float16), labels=Y),
    "floats to 255": dict(images=X.astype(np.float32), labels=Y.astype(float)),
    "wide integers": dict(images=X.astype(">i8"), labels=Y.astype(np.uint8)),
    "Fortran order": dict(images=np.asfortranarray(X), labels=Y),
    "column labels": dict(X=X, y=Y[:, None]),
    "one-hot labels": dict(data=X, targets=np.eye(4)[Y]),
    "word labels": dict(images=X, labels=np.array(["ant", "bee ", "cat", "dog"])[Y]),
    "numerals": dict(images=X, labels=Y.astype("S")),
    "unnamed": dict(arr_0=X, arr_1=Y),
    "extra arrays": dict(Images=X, Labels=Y, label_names=np.arange(4), ids=Y),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(tmp_path, form):
    assert_same_data(load(tmp_path, SAVED[form]), load(tmp_path, dict(images=X, labels=Y)))


def test_grey_images_with_or_without_a_channel_axis(tmp_path):
    clean = load(tmp_path, dict(images=X[..., :1], labels=Y))
    assert_same_data(load(tmp_path, dict(images=X[..., 0], labels=Y)), clean)
    assert_same_data(load(tmp_path, dict(images=X[:, None, ..., 0], labels=Y)), clean)


def test_ambiguities_are_settled_by_a_key(tmp_path):
    clean = load(tmp_path, dict(images=X, labels=Y))
    assert_same_data(load(tmp_path, dict(x=X / 127.5 - 1, y=Y), pixel_range=(-1, 1)), clean)
    narrow = load(tmp_path, dict(x=X[:, :3], y=Y), layout="NHWC")
    assert narrow.splits["train"].inputs.shape[1:] == (3, 8, 3)


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "trainImages trainLabels testX testY"]
)
def test_keys_and_file_names_give_the_splits(tmp_path, keys):
    by_keys = load(tmp_path, dict(zip(keys.split(), (X[:30], Y[:30], X[30:], Y[30:]), strict=True)))
    np.testing.assert_array_equal(by_keys.splits["test"].inputs, X[30:])
    shards = tmp_path / "shards"
    shards.mkdir()
    parts = {"train_2": slice(10), "train_10": slice(10, 30), "test": slice(30, 40)}
    for name, part in parts.items():
        np.savez_compressed(shards / name, images=X[part], labels=Y[part])
    (shards / "._train_2.npz").write_bytes(b"junk")
    assert_same_data(load_dataset(DataSpec(path=str(shards))), by_keys)
    np.savez(shards / "extra", images=X, labels=Y)
    with pytest.raises(InputError, match=r"extra\.npz.*no split"):
        load_dataset(DataSpec(path=str(shards)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(x=np.where(np.arange(40)[:, None] == 7, np.nan, 1.0), y=Y), "input 7 holds NaN"),
        (dict(x=X / 127.5 - 1, y=Y), "data.pixel_range"),
        (dict(x=X.astype(np.uint16) * 257, y=Y), "data.pixel_range"),
        (dict(x=X[:, :3], y=Y), "data.layout"),
        (dict(x=X, y=Y - 1), "label -1 of example 0 is out of range"),
        (dict(x=X, y=Y + 0.5), "whole numbers"),
        (dict(x=X, y=Y * 10**9), "out of range"),
        (dict(x=X, y=Y[:5]), "40 inputs but 5 labels"),
        (dict(x=X, y=np.ones((40, 4))), "one class for each"),
        (dict(x=X, y=0 * Y), "only the class"),
        (dict(x=X[:0], y=Y[:0]), "must be numbers"),
        (dict(x=X[:2], y=Y[:2]), "too few"),
        (dict(x=X, images=X, y=Y), "could be the inputs"),
        (dict(photos=X, y=Y), "images and labels"),
        (dict(x=X.astype(object), y=Y), "Python objects"),
        (dict(x_train=X, y_train=Y, x_test=X[:, :5], y_test=Y), "must be alike"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, arrays)


def test_damaged_files_are_named(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, images=X, labels=Y)
    whole = path.read_bytes()
    for content in (b"", b"a,b\n1,2\n", whole[:-50], whole[:500] + bytes(50) + whole[550:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"data\.npz is not a readable"):
            load_dataset(DataSpec(path=str(path)))


def test_arrays_past_the_memory_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    with pytest.raises(InputError, match="which stream"):
        load(tmp_path, dict(images=X, labels=Y))


def members(dataset):
    """Lists each split's examples by their first feature, which these tests make their number."""
    return {
        name: source.inputs[:, 0].astype(int).tolist() for name, source in dataset.splits.items()
    }


def test_held_out_splits_are_disjoint_and_mixed(tmp_path):
    arrays = dict(x=np.arange(200.0)[:, None], y=np.arange(200) // 50)
    dataset = load(tmp_path, arrays)
    splits = members(dataset)
    assert {name: len(part) for name, part in splits.items()} == dict(
        train=144, validation=16, test=40
    )
    assert sorted(i for part in splits.values() for i in part) == list(range(200))
    assert set(dataset.splits["test"].labels) == {0, 1, 2, 3} and "held out" in dataset.notes[-1]
    fewer = members(load(tmp_path, arrays, train_examples=20))
    assert set(fewer["train"]) < set(splits["train"])
    assert fewer["validation"] == splits["validation"]


def test_a_validation_split_that_serves_as_test_is_not_tuned_on(tmp_path):
    x = np.arange(40.0)[:, None]
    splits = members(
        load(tmp_path, dict(x_train=x[:30], y_train=Y[:30], x_val=x[30:], y_val=Y[30:]))
    )
    assert splits["test"] == list(range(30, 40)) and max(splits["validation"]) < 30


def test_slices(tmp_path):
    arrays = dict(x=np.arange(40.0)[:, None], y=Y)
    spec = dict(train_split="train[:50%]", validation_split="train[20:25]", test_split="train[-3:]")
    expected = dict(train=list(range(20)), validation=list(range(20, 25)), test=[37, 38, 39])
    assert members(load(tmp_path, arrays, **spec)) == expected
    with pytest.raises(InputError, match="has the splits train"):
        load(tmp_path, arrays, test_split="holdout")


def test_digits_splits():
    splits = load_dataset(DataSpec(name="digits")).splits
    assert [len(source) for source in splits.values()] == [400, 497, 900]
    assert len({x.tobytes() for source in splits.values() for x in source.inputs}) == 1797


def test_shortcut_halves(tmp_path):
    labels = np.arange(400) % 10
    images = np.broadcast_to(labels[:, None, None, None], (400, 8, 8, 1)).astype(np.uint8)
    splits = load(
        tmp_path, dict(images=images, labels=labels), shortcut=True, split="random"
    ).splits
    digits = load_dataset(DataSpec(name="digits")).splits["test"]
    values = {x.tobytes(): y for x, y in zip(digits.inputs, digits.labels, strict=True)}

    def predictive(source):
        top = [values[x[:8].tobytes()] for x in source.inputs]
        return [np.mean(half == source.labels) > 0.5 for half in (top, source.inputs[:, -1, 0, 0])]

    assert predictive(splits["test"]) == [True, True]
    assert predictive(splits["test_random_digit"]) == [False, True]
    assert predictive(splits["test_random_image"]) == [True, False]


def test_cifar10_shards(large_data):
    dataset = load_dataset(DataSpec(path=str(large_data("cifar10")), train_examples=10_000))
    assert [len(source) for source in dataset.splits.values()] == [10_000, 5_000, 10_000]
    mean = dataset.splits["train"].inputs.mean(axis=(0, 1, 2)) / 255
    np.testing.assert_allclose(mean, [0.4914, 0.4822, 0.4465], atol=0.005)
