"""Tables of features, in every format and as people save them."""

import csv
import gzip
import io
import json
import random

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from sklearn.preprocessing import StandardScaler
from text_rows import read_rows

from ed_jax import InputError, storage
from ed_jax.data import targets
from ed_jax.data.datasets import load_dataset
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables import headers

RNG = random.Random(0)
HEADER = ["id", "Größe", "price", "colour", "note", "kind"]
ROWS = [
    [
        7 * i + 100,
        None if i % 9 == 4 else round(RNG.gauss(0, 3), 2),
        round(RNG.uniform(900, 3000), 1),
        RNG.choice(["red", "green", "blue; dark"]),
        f'a "remark", number {i}',
        ["Cat", "dog", "fox"][i % 3],
    ]
    for i in range(60)
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}


def csv_text(rows=ROWS, header=HEADER, number=str, missing="", **options):
    def cell(x):
        if x is None:
            return missing
        return number(x) if isinstance(x, float) else x

    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows([header, *([cell(x) for x in row] for row in rows)])
    return buffer.getvalue()


def with_decimal_comma(x):
    return f"{x:,}".translate(str.maketrans(".,", ",."))


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def as_parquet(columns):
    buffer = io.BytesIO()
    parquet.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


FORMS = {
    "tabs.tsv": csv_text(delimiter="\t"),
    "german.csv": csv_text(delimiter=";", number=lambda x: str(x).replace(".", ",")).encode(
        "cp1252"
    ),
    "thousands.csv": csv_text(delimiter=";", number=with_decimal_comma),
    "commas_in_quotes.csv": csv_text(number=with_decimal_comma),
    "formatted.csv": csv_text(number=lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:.2f})"),
    "spaced.csv": csv_text(
        delimiter=";", number=lambda x: with_decimal_comma(x).replace(".", "\xa0")
    ),
    "bom.csv": csv_text().encode("utf-8-sig"),
    "utf16.tsv": csv_text(delimiter="\t").encode("utf-16"),
    "title.csv": "Animals, by kind\r\nkind,,,,,\r\n\r\n" + csv_text(),
    "blanks.csv": csv_text([*ROWS[:5], [], [""] * 6, [" "], *ROWS[5:]]) + "\r\n\r\n",
    "trailing.csv": csv_text([[*row, ""] for row in ROWS[:9]] + ROWS[9:], [*HEADER, "", ""]),
    "pandas.csv": csv_text([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER], missing="NaN"),
    "r.csv": csv_text(missing="NA", quoting=csv.QUOTE_ALL),
    "excel.csv": csv_text(missing="#N/A", number="{:E}".format),
    "packed.csv.gz": gzip.compress(csv_text().encode()),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "sparse.jsonl": "\n".join(json.dumps({k: x for k, x in r.items() if x}) for r in RECORDS),
    "lines.json.gz": gzip.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "records.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lists.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(x)) for name, x in COLUMNS.items()}),
    "split.json": json.dumps({"columns": HEADER, "data": ROWS}),
    "arrow.parquet": as_parquet(COLUMNS),
    "coded.parquet": as_parquet(COLUMNS | {"kind": pa.array(COLUMNS["kind"]).dictionary_encode()}),
    "book.xlsx": workbook([["About"]], [["Animals"], [], HEADER, *ROWS[:5], [], *ROWS[5:]]),
}


def load(folder, content, name="a.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_dataset(DataSpec(**{"path": str(folder / name), "label_column": "kind"} | options))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_result(name, tmp_path, monkeypatch):
    clean = load(tmp_path, csv_text())
    for block in (2**20, 12):
        monkeypatch.setattr(headers, "BLOCK", block)
        dataset = load(tmp_path, FORMS[name], name)
        assert dataset.fingerprint == clean.fingerprint
        assert dataset.class_names == ("Cat", "dog", "fox")


@pytest.mark.parametrize("label_first", [False, True])
def test_a_header_may_be_longer_than_a_cell(label_first, tmp_path):
    names = [f"{'gene' * 400}{i}" for i in range(100)]  # 160,000 characters in all.
    rng = np.random.default_rng(0)
    rows = [[*map(str, rng.random(100).round(3)), "ab"[i % 2]] for i in range(20)]

    def loaded(header):
        lines = [[*header, "kind"], *rows]
        lines = [line[::-1] for line in lines] if label_first else lines
        return load(tmp_path, "\n".join(map(",".join, lines)))

    long, short = loaded(names), loaded([f"gene{i}" for i in range(100)])
    assert long.fingerprint == short.fingerprint


def test_a_column_with_a_unit_takes_the_decimal_mark_of_the_others():
    cells = {"height": ["1,5", "2,25"], "weight": ["1,250 kg", "2,500 kg"]}
    table = headers.from_values("a.csv", list(cells), cells.values(), [2, 3])
    np.testing.assert_array_equal(table.finite_numbers(1, "leave it out", "kg"), [1.25, 2.5])


def test_columns_are_encoded_by_the_training_rows_alone(tmp_path):
    (tmp_path / "test.csv").write_text(csv_text([[1, None, 1e6, "pink", "", "fox"]] * 2), "utf-8")
    dataset = load(tmp_path, csv_text(), "train.csv", path=str(tmp_path), validation_fraction=0)
    numbers = np.array([row[1:3] for row in ROWS], float)
    scaler = StandardScaler().fit(numbers)
    inputs = dataset.splits["train"].inputs
    np.testing.assert_allclose(inputs[:, [0, 2]], np.nan_to_num(scaler.transform(numbers)), 1e-6)
    np.testing.assert_array_equal(inputs[:, 1], np.isnan(numbers[:, 0]))
    colours = dataset.encoding["columns"][3]["categories"]
    assert [colours[i] for i in inputs[:, 3:].argmax(1)] == COLUMNS["colour"]
    expected = [0, 1, scaler.transform([[0, 1e6]])[0, 1], 0, 0, 0]
    np.testing.assert_allclose(dataset.splits["test"].inputs[0], expected, 1e-6)
    notes = " ".join(dataset.notes)
    for part in ("an id: id, note.", "Standardised: Größe, price.", "One-hot: colour."):
        assert part in notes
    assert "flagged: Größe." in notes and "Cat (20)" in notes


def test_the_guesses_can_be_overruled(tmp_path):
    def uses(**options):
        return [c["use"] for c in load(tmp_path, csv_text(), **options).encoding["columns"]]

    assert uses(feature_columns="id")[:2] == ["standardised", "left out as asked"]
    assert uses(ignore_columns="PRICE", categorical_columns="note")[2::2] == [
        "left out as asked",
        "one-hot",
    ]


def csv_with_cell(row, column, value, **options):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return csv_text(rows, **options)


DOUBTFUL = csv_text([[f"{i % 7 + 1},250", i % 2] for i in range(30)], ["x", "kind"])


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", csv_with_cell(3, 2, "12 kg"), {}, r"line 5: price is '12 kg'"),
        ("a.csv", csv_with_cell(3, 2, "inf"), {}, r"line 5: price is 'inf'"),
        ("a.csv", csv_with_cell(3, 2, "1,5"), {}, r"line 5: price is '1,5'"),
        ("a.csv", csv_with_cell(7, 5, "NaN"), {}, "line 9: the label is NaN"),
        ("a.csv", csv_with_cell(7, 5, ""), {}, "line 9: the label is empty"),
        ("a.csv", DOUBTFUL, {}, "line 2: x is 1,250.*data.decimal"),
        ("a.csv", csv_text(), {"label_column": "price"}, "task=regression"),
        ("a.csv", csv_text(), {"label_column": "id"}, "task=regression"),
        ("a.csv", csv_text(), {"task": "regression"}, "line 2: kind is 'Cat'"),
        ("a.csv", csv_text(), {"label_column": "Größe", "task": "regression"}, "line 6: the label"),
        ("a.csv", csv_text(), {"label_column": "knid"}, "expected .* knid.*id,Größe"),
        ("a.csv", csv_text(), {"ignore_columns": "prize"}, "'prize', for data.ignore_columns"),
        (
            "a.csv",
            csv_text(header=[*"abcd", "class", "target"]),
            {"label_column": ""},
            "class or target",
        ),
        ("a.csv", csv_text(header=["id", "x", "x", *HEADER[3:]]), {}, "one column 'x'"),
        (
            "a.csv",
            csv_text([r[4:] for r in ROWS], HEADER[4:]),
            {},
            "no column to learn from.*glue_bert",
        ),
        ("a.csv", csv_text() + csv_text(), {}, "line 62: the header is repeated"),
        ("a.csv", csv_text() + "Total:,9,99,,,dog", {}, "line 62: 'Total:' marks a summary"),
        ("a.csv.gz", FORMS["packed.csv.gz"][:-20], {}, "Cannot read"),
        ("a.parquet", b"PAR1", {}, "Cannot read"),
        ("a.xlsx", b"a,b", {}, "Cannot read"),
        ("a.xlsx", workbook([HEADER, *ROWS], [HEADER, *ROWS]), {}, "sheets"),
        ("a.json", FORMS["records.json"][:-9], {}, "no table in JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_errors_name_the_cause(name, content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, name, **options)


def test_the_advice_on_a_doubtful_mark_works(tmp_path):
    point, comma = (load(tmp_path, DOUBTFUL, decimal=mark) for mark in ("point", "comma"))
    means = [dataset.encoding["columns"][0]["mean"] for dataset in (point, comma)]
    assert means[0] == pytest.approx(1000 * means[1])


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "max_data_bytes", lambda: 1000)
    with pytest.raises(InputError, match="quarter of memory"):
        load(tmp_path, FORMS["packed.csv.gz"], "a.csv.gz")


@pytest.mark.parametrize(
    "form", [";".join, ", ".join, str, json.dumps, lambda tags: str(np.array(tags))]
)
def test_a_column_of_tags_is_as_columns_of_truths(form, tmp_path):
    truths = np.random.default_rng(0).random((60, 3)) < 0.5
    rows = [[x, *map(str, row)] for x, row in zip(COLUMNS["price"], truths, strict=True)]
    wide = load(tmp_path, csv_text(rows, "xabc"), task="multilabel", label_column="a,b,c")
    tags = [
        [row[0], form([t for t, y in zip("abc", row[1:], strict=True) if y == "True"])]
        for row in rows
    ]
    long = load(tmp_path, csv_text(tags, ["x", "kind"]), task="multilabel")
    assert long.fingerprint == wide.fingerprint and long.class_names == tuple("abc")


@pytest.mark.parametrize("seed", range(5))
def test_a_stratified_part_holds_each_class_in_proportion(seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[rng.choice(4, 200, p=[0.6, 0.3, 0.07, 0.03]), 4]
    held = targets.stratified(labels, 50)
    assert len(set(held)) == 50 and 4 not in labels[held]
    assert np.abs(np.bincount(labels[held], minlength=4) - np.bincount(labels)[:4] / 4).max() <= 1


def test_a_class_that_training_lacks_and_a_file_without_labels_are_reported(tmp_path):
    (tmp_path / "val.csv").write_text(csv_with_cell(0, 5, "owl"), "utf-8")
    (tmp_path / "test.csv").write_text(csv_text([row[:5] for row in ROWS], HEADER[:5]), "utf-8")
    notes = " ".join(load(tmp_path, csv_text(), "train.csv", path=str(tmp_path)).notes)
    assert "held-out classes: owl" in notes and "test.csv has no labels" in notes


@pytest.mark.parametrize("seed", range(3))
def test_valid_utf8_is_never_taken_for_another_encoding(seed, tmp_path):
    rng = random.Random(seed)
    path = storage.as_path(tmp_path / "a.csv")
    for letters in ("Ωμ abc", "ÃÂ©° abc", "хорошо.", "ไทย abc", "😀❤️x") * 10:
        word = "x" + "".join(rng.choices(letters, k=rng.choice([1, 3, 20]))) + "x"
        path.write_bytes(f"text,label\n{word},1\n".encode())
        assert read_rows(path) == [(word, "1")]
