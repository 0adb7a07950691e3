"""A table is judged by its values, and later data is read as the training data was."""

import json

import numpy as np
import pandas as pd
import pytest

from ed_jax import InputError
from ed_jax.data import raw
from ed_jax.data.datasets import load_dataset, open_held_out
from ed_jax.data.spec import DataSpec
from ed_jax.tasks.problem import Problems

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=120).round(3)


def load(tmp_path, keys=None, **columns):
    frame = pd.DataFrame({"u": NOISE, "label": ["a", "b"] * 60} | columns)
    frame.to_csv(tmp_path / "t.csv", index=False)
    return load_dataset(DataSpec(path=str(tmp_path / "t.csv"), **keys or {}))


def column(dataset, name):
    return next(c for c in dataset.encoding["columns"] if c["name"] == name)


def german(x):
    return f"{x:,.2f}".translate(str.maketrans(",.", ".,"))


def with_trailing_minus(x, number_format=""):
    digits = format(abs(x), number_format)
    return f"{digits}-" if x < 0 else digits


NUMBERS = [float, "{:.2f}".format, "{:,.2f}".format, german, "{:.2f} €".format, "{:.6e}".format]
NUMBERS += [lambda x: with_trailing_minus(x, ".2f")]
TRUTHS = [bool, int, float, lambda x: str(bool(x)).upper(), lambda x: "yes" if x else "no"]
WORDS = [str, str.upper, " {} ".format]
WRITERS = {
    "a.csv": lambda f, p: f.to_csv(p, index=False),
    "b.csv": lambda f, p: f.to_csv(p, index=False, sep=";", encoding="utf-16"),
    "c.tsv.gz": lambda f, p: f.to_csv(p, index=False, sep="\t"),
    "d.parquet": lambda f, p: f.to_parquet(p),
    "e.jsonl": lambda f, p: f.to_json(p, orient="records", lines=True),
    "f.json": lambda f, p: f.to_json(p),
    "g.xlsx": lambda f, p: f.to_excel(p, index=False),
}


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_give_the_same_inputs_in_every_format_and_spelling(tmp_path, seed):
    rng = np.random.default_rng(seed)
    amount = rng.normal(0, 10 ** rng.uniform(1, 4), 40).round(2)
    member = rng.random(40) < 0.5
    kind = rng.choice(["red", "grün", "sky blue"], 40)
    labels = rng.choice(["no", "yes"], 40)

    def spelt():
        """Returns the table with each column in a random spelling, and in a random order."""
        columns = {
            "amount": list(map(rng.choice(NUMBERS), amount.tolist())),
            "member": list(map(rng.choice(TRUTHS), member.tolist())),
            "kind": list(map(rng.choice(WORDS), kind.tolist())),
            "label": list(map(rng.choice(TRUTHS), labels == "yes")),
        }
        return pd.DataFrame(columns)[rng.permutation(list(columns))]

    name = list(WRITERS)[seed % len(WRITERS)]
    WRITERS[name](spelt(), tmp_path / name)
    trained = load_dataset(DataSpec(path=str(tmp_path / name)))
    expected = raw.prepare_rows(
        {"amount": amount, "member": member, "kind": kind}, trained.encoding
    )
    assert len(np.unique(expected, axis=0)) == len({*zip(amount, member, kind, strict=True)})
    np.testing.assert_allclose(raw.prepare_rows(spelt(), trained.encoding), expected, atol=1e-5)
    for name, write in WRITERS.items():
        write(spelt(), tmp_path / name)
        spec = DataSpec(path=str(tmp_path / name), encoding=json.dumps(trained.encoding))
        source, notes = open_held_out(spec, trained.class_names)
        np.testing.assert_allclose(source.inputs, expected, atol=1e-5, err_msg=name)
        assert source.labels.tolist() == (labels == "yes").tolist()
        assert not any("lacks" in note for note in notes)


@pytest.mark.parametrize(
    ("spell", "later", "value"),
    [
        (german, "1.250", 1250),
        ("{:,.2f}".format, "1,250", 1250),
        ("{:.1f} kg".format, "900kg", 900),
    ],
)
def test_marks_and_units_are_remembered(tmp_path, spell, later, value):
    encoding = load(tmp_path, w=[spell(x) for x in RNG.uniform(500, 4000, 120)]).encoding
    inputs = raw.prepare_rows({"u": [0], "w": [later]}, encoding)
    np.testing.assert_array_equal(inputs, raw.prepare_rows({"u": [0], "w": [value]}, encoding))
    with pytest.raises(InputError, match="w is '3 lb'"):
        raw.prepare_rows({"u": [0], "w": ["3 lb"]}, encoding)


@pytest.mark.parametrize("later", [[0.4], [0.4, 25.0], ["12%", "0.4"]])
def test_percent_signs_are_never_guessed(tmp_path, later):
    rates = RNG.uniform(5, 60, 120).round(1)
    signed, bare = (load(tmp_path, w=w).encoding for w in ([f"{x}%" for x in rates], rates))
    with pytest.raises(InputError, match="whether w has percent signs"):
        raw.prepare_rows({"u": [0] * len(later), "w": later}, signed)
    with pytest.raises(InputError, match="whether w has percent signs"):
        raw.prepare_rows({"u": [0], "w": ["12%"]}, bare)
    np.testing.assert_array_equal(
        raw.prepare_rows({"u": [0], "w": ["0.4%"]}, signed),
        raw.prepare_rows({"u": [0], "w": [0.4]}, bare),
    )


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_a_run_reads_the_durations_that_it_trained_on(tmp_path, unit):
    waits = pd.to_timedelta(np.arange(120) * 7 % 120, unit="min").as_unit("us")
    frame = pd.DataFrame({"wait": waits, "label": ["a", "b"] * 60})
    frame.to_parquet(tmp_path / "t.parquet")
    trained = load_dataset(DataSpec(path=str(tmp_path / "t.parquet")))
    inputs = raw.prepare_rows(frame.assign(wait=waits.as_unit(unit)), trained.encoding)
    stored = np.concatenate([split.inputs for split in trained.splits.values()])
    np.testing.assert_allclose(np.sort(inputs, axis=0), np.sort(stored, axis=0), atol=1e-6)


def test_unknown_values_are_counted_and_refused_if_they_are_most(tmp_path):
    encoding = load(tmp_path, wall=["None", "brick", "stone"] * 40).encoding
    none = raw.prepare_rows({"u": [0, 0], "wall": ["None", np.nan]}, encoding)
    np.testing.assert_array_equal(none[0], none[1])
    with pytest.warns(UserWarning, match="wall has values that training lacks in 2 of 6 rows: mud"):
        raw.prepare_rows({"u": [0] * 6, "wall": ["brick", "stone", "mud"] * 2}, encoding)
    with pytest.raises(InputError, match=r"wall has values .* 4 of 6 rows: b, s"):
        raw.prepare_rows({"u": [0] * 6, "wall": ["brick", "b", "s"] * 2}, encoding)


@pytest.mark.parametrize(
    ("name", "values", "use"),
    [
        ("NO", RNG.uniform(0, 90, 120), "standardised"),
        ("NO", RNG.integers(0, 300, 120), "standardised"),
        ("key", RNG.integers(0, 12, 120), "standardised"),
        ("No", RNG.choice(10**6, 120, replace=False), "left out as an id"),
        ("n", np.sort(RNG.choice(200, 120, replace=False)), "left out as an id"),
        ("n", np.arange(120) + 5000, "left out as an id"),
        ("rank", RNG.permutation(120) + 1, "standardised"),
        ("price", np.sort(RNG.choice(10**6, 120, replace=False)), "standardised"),
        ("w", [with_trailing_minus(x) for x in NOISE], "standardised"),
        ("w", [f"{x} mg/dl" for x in NOISE], "standardised"),
        ("w", ["0", "1", "2", "3+"] * 30, "one-hot"),
        ("w", [f"{i} Main Street" for i in range(120)], "left out as an id or free text"),
        ("w", RNG.dirichlet([1] * 3, 120).sum(1), "left out as constant"),
        ("w", RNG.dirichlet([1] * 3, 120).round(6).sum(1).round(6), "left out as constant"),
        ("w", 1.7e9 + RNG.uniform(0, 60, 120), "standardised"),
    ],
)
def test_a_column_is_judged_by_its_values(tmp_path, name, values, use):
    assert column(load(tmp_path, **{name: values}), name)["use"] == use


@pytest.mark.parametrize("other", ["<0.5", "pending", "7 lb"])
def test_a_mostly_numeric_column_is_never_left_out(tmp_path, other):
    numbers = [f"{x} kg" for x in NOISE] if other == "7 lb" else NOISE
    cells = [other if i % 5 > 2 else number for i, number in enumerate(numbers)]
    with pytest.raises(InputError, match=f"line 5: w is '{other}'"):
        load(tmp_path, w=cells)


@pytest.mark.parametrize(
    ("labels", "names", "note"),
    [
        (["+", "-"] * 60, ("+", "-"), "+ (43), - (43)"),
        (["+"] * 110 + ["-"] * 10, ("+", "-"), "- (7)"),
        (["a", "A", "b"] * 40, ("A", "a", "b"), "A (29)"),
        (["Cat", "Cat", "cat", "Dog"] * 30, ("Cat", "Dog"), "cat as Cat"),
        (["dog.", "ｄｏｇ"] + ["dog", "cat"] * 59, ("cat", "dog"), "dog. as dog, ｄｏｇ as dog"),
        (["007", "012", "100"] * 40, ("007", "012", "100"), "007 (29)"),
        (["drama"] + ["Drama"] * 59 + ["Sci-Fi"] * 60, ("Drama", "Sci-Fi"), "drama as Drama"),
    ],
)
def test_labels_keep_their_spelling(tmp_path, labels, names, note):
    dataset = load(tmp_path, label=labels)
    assert dataset.class_names == names
    assert note in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("labels", "in_python", "in_npz", "in_table"),
    [
        (["b", "C", "a"], "C a b", "C a b", "a b C"),
        (["3", "10", "2"], "10 2 3", "0 1 2 3 4 5 6 7 8 9 10", "2 3 10"),
        ([3, 1, 4], "0 1 2 3 4", "0 1 2 3 4", "1 3 4"),
    ],
)
def test_each_kind_of_data_numbers_its_classes_as_stored_runs_do(
    tmp_path, labels, in_python, in_npz, in_table
):
    x = NOISE[:, None]
    y = np.array(labels * 40)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    from_npz = load_dataset(DataSpec(path=str(tmp_path / "a.npz")))
    assert " ".join(Problems(data=(x, y)).load(DataSpec()).class_names) == in_python
    assert " ".join(from_npz.class_names) == in_npz
    assert " ".join(load(tmp_path, label=y).class_names) == in_table


def test_a_rare_dash_among_words_is_a_missing_label(tmp_path):
    labels = ["-"] * 6 + ["a", "b"] * 57
    with pytest.raises(InputError, match=r"line 2: the label is - .* missing"):
        load(tmp_path, label=labels)
    with pytest.raises(InputError, match="marks a missing value"):
        Problems(data=(NOISE[:, None], labels)).load(DataSpec())


def test_spaces_part_tags_only_if_nothing_else_does(tmp_path):
    task = {"task": "multilabel"}
    assert load(tmp_path, task, label=["a b", "b", "c"] * 40).class_names == ("a", "b", "c")
    trained = load(tmp_path, task, label=["a b;c", "a b", "c"] * 40)
    assert trained.class_names == ("a b", "c")
    later = load(
        tmp_path, task | {"encoding": json.dumps(trained.encoding)}, label=["a b", "c"] * 60
    )
    assert later.class_names == ("a b", "c")


@pytest.mark.parametrize("rare", ["a", "z"])
def test_f1_is_the_rarer_classs(tmp_path, rare):
    dataset = load(tmp_path, label=[rare] * 20 + ["m"] * 100)
    assert dataset.class_names[dataset.encoding["f1_class"]] == rare


def test_a_wrapped_header(tmp_path):
    assert column(load(tmp_path, **{"weight\n(kg)": NOISE}), "weight (kg)")["use"] == "standardised"


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_arrays_are_standardised_before_they_are_rounded(tmp_path, dtype):
    x = (4 * 10**9 + np.arange(120))[:, None].astype(dtype)
    y = np.arange(120) % 2
    np.savez(tmp_path / "a.npz", x=x, y=y)
    spec = DataSpec(path=str(tmp_path / "a.npz"), standardize=True)
    for dataset in (load_dataset(spec), Problems(data=(x, y)).load(spec)):
        assert sum(len(np.unique(s.inputs)) for s in dataset.splits.values()) == 120
        assert dataset.splits["train"].inputs.dtype == np.float32
        assert len(np.unique(raw.prepare_rows(x, dataset.encoding))) == 120


def test_an_index_in_another_order_is_refused():
    x = pd.DataFrame({"u": NOISE})
    with pytest.raises(InputError, match="same index in another order"):
        Problems(data=(x.sort_values("u"), x.u > 0)).load(DataSpec())


def test_a_key_names_one_of_two_columns_that_are_spelt_alike(tmp_path):
    dataset = load(tmp_path, {"ignore_columns": "CD4+"}, **{"CD4+": NOISE, "CD4-": -NOISE})
    assert column(dataset, "CD4+")["use"] == "left out as asked"
    assert column(dataset, "CD4-")["use"] == "standardised"
