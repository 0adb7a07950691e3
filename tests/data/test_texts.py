"""Tables of texts as people save them, GLUE's files, and TFDS's."""

import csv
import io
import json
import random
import struct

import pytest
from etils import epath
from helpers import Bytes
from text_rows import read_rows

from ed_jax import InputError, storage
from ed_jax.data.datasets import open_catalog
from ed_jax.data.readers import glue
from ed_jax.data.spec import DataSpec

ROWS = [
    ('"Déjà vu", she said; twice', "Positive"),
    ("it costs 5 € – or so", "negative"),
    ('a 12" record', "negative"),
    ("two\nlines", "positive"),
    ("#1 = NA", "negative"),
]


def examples(path, split="train", **options):
    """Reads a split back as pairs of a text and a label."""
    source = open_catalog(DataSpec(path=str(path), tokenizer=Bytes(), **options)).open(split)
    texts = [bytes(row.tolist()).decode().strip() for row in source.inputs]
    return list(zip(texts, source.labels.tolist(), strict=True))


def table(rows=ROWS, header=("text", "label"), **options):
    """Returns the text of a CSV file with these rows."""
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows([header, *rows])
    return buffer.getvalue()


def jsonl(labels):
    rows = zip(ROWS, labels, strict=True)
    return "".join(json.dumps({"Label": y, "text": x, "id": 1}) + "\n\n" for (x, _), y in rows)


EXPECTED = [(text, int(label.lower() == "positive")) for text, label in ROWS]
FORMS = {
    "clean.csv": table().encode(),
    "semicolons.csv": table(delimiter=";").encode(),
    "tabs.TSV": table(delimiter="\t").encode(),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n").encode(),
    "cr.csv": table().replace("\n", "\r").encode(),
    "windows.csv": table().encode("cp1252"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "case.csv": table(header=(" TEXT", "Label ")).encode(),
    "blanks.csv": ("\n" + table([ROWS[0], (), ("", ""), *ROWS[1:]]) + " \n").encode(),
    "title.csv": ("sep=;\nReviews, by label;;\n\n" + table(delimiter=";")).encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "numbers.csv": table([(x, f"{y}.0") for x, y in EXPECTED]).encode(),
    "pandas.csv": table(
        [(i, y, x, "") for i, (x, y) in enumerate(ROWS)], ("", "sentiment", "review", "")
    ).encode(),
    "words.jsonl": jsonl(y for _, y in ROWS).encode("utf-8-sig"),
    "truth.jsonl": jsonl(bool(y) for _, y in EXPECTED).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert examples(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_csv_module_writes_is_read_back(seed, tmp_path):
    rng = random.Random(seed)
    path = epath.Path(tmp_path / "any.csv")
    for delimiter in ",;\t|":
        words = ["".join(rng.choices("ab\"',;\t|\n é\u2028", k=6)) for _ in range(60)]
        rows = [(f"x{a}x", f'"{b}x', "1") for a, b in zip(words[::2], words[1::2], strict=True)]
        path.write_text(table(rows, ("premise", "hypothesis", "label"), delimiter=delimiter))
        assert read_rows(path) == rows


@pytest.mark.parametrize("second", ["plain", 'closed here"'])
def test_a_tsv_that_does_not_quote_loses_no_row(second, tmp_path):
    (tmp_path / "raw.tsv").write_text(f'text\tlabel\n"opened\t0\n{second}\t1\n')
    assert examples(tmp_path / "raw.tsv") == [('"opened', 0), (second, 1)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\na,0\n\nb, c,1\n", "line 4: 3 cells"),
        ("a.csv", b'text,label\n"a\nb",0\nc\n', "line 4: 1 cells"),
        ("a.csv", b'text,label\na,0\n"b,1\nc,0\n', "line 3: unexpected end"),
        ("a.csv", b"text,label\na,0\nb,\n", "line 3: the label is empty"),
        ("a.csv", b"text,label\n ,0\n", "line 2: a text is empty"),
        ("a.csv", b"text,label\na,0\nText,Label\n", "line 3: the header is repeated"),
        ("a.csv", table([("очень интересный фильм", "хорошо")] * 9).encode("cp1251"), "UTF-8"),
        ("a.csv", b"PK\x03\x04\x00", "not readable"),
        ("a.csv", b"good,1\nbad,0\n", "line 1: expected the columns"),
        ("a.csv", b"good,1\nbad,0\nfine,class\nfun,1\nsad,0\n", "line 1: expected the columns"),
        ("a.csv", b"text,text,label\na,b,0\n", "line 1: .* once each"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text,label\n", "no examples"),
        ("a.csv", table([("a", i) for i in range(30)]).encode(), "30 different labels"),
        ("a.jsonl", b'{"text": "a", "label": 0}\n{"text": "b"\n', "line 2: not a JSON object"),
        ("a.jsonl", b'{"text": "a", "label": 0}\n{"text": "b"}\n', "line 2: expected"),
        ("a.jsonl", b'{"text": "a", "label": null}\n', "line 1: the label is empty"),
        ("a.jsonl", b'{"text": "a", "label": [0, 1]}\n', "line 1: .* one value"),
    ],
)
def test_errors_name_the_file_and_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name},? .*{message}"):
        examples(tmp_path / name)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_TEXT_BYTES", 9)
    (tmp_path / "a.csv").write_text(table())
    with pytest.raises(InputError, match="over the limit"):
        examples(tmp_path / "a.csv")


def test_named_columns_and_split_files(tmp_path):
    (tmp_path / "my_train.csv").write_text("Q,A,note,Stars\nq,a,x,10\nr,b,y,9\n")
    (tmp_path / "dev.jsonl").write_text('{"a": "c", "q": "s", "stars": 10}')
    columns = {"text_columns": "q, a", "label_column": "stars"}
    assert examples(tmp_path, **columns) == [("q|a", 1), ("r|b", 0)]
    assert examples(tmp_path, "validation", **columns) == [("s|c", 1)]
    (tmp_path / "test.csv").write_text("q,a,stars\nt,d,8\n")
    with pytest.raises(InputError, match=r"test.csv, line 2: the training split has no label '8'"):
        examples(tmp_path, **columns)


@pytest.mark.parametrize(
    ("name", "counts", "score"),
    [("rte", (2490, 277), "accuracy"), ("mrpc", (3668, 408), "accuracy"),
     ("cola", (8551, 1043), "matthews")],
)  # fmt: skip
def test_glue_has_all_its_rows(name, counts, score, large_data):
    spec = DataSpec(name=f"glue/{name}", path=str(large_data("glue")), tokenizer=Bytes())
    catalog = open_catalog(spec)
    assert tuple(len(catalog.open(split)) for split in ("train", "validation")) == counts
    assert catalog.main_score == score


def write_mrpc_as_tfds(tmp_path, rows):
    """Writes five rows as TFDS would: shuffled, and with secret labels in the test split."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    folder = tmp_path / "tfds/glue/mrpc/2.0.0"
    folder.mkdir(parents=True)
    for split in ("train", "validation", "test"):
        records = []
        for i in (3, 0, 4, 2, 1):
            example = tf_example_pb2.Example()
            feature = example.features.feature
            feature["idx"].int64_list.value.append(i)
            feature["label"].int64_list.value.append(-1 if split == "test" else rows[i][2])
            for key, text in zip(("sentence1", "sentence2"), rows[i], strict=False):
                feature[key].bytes_list.value.append(text.encode())
            records.append(example.SerializeToString())
        content = b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in records)
        (folder / f"glue-{split}.tfrecord-00000-of-00001").write_bytes(content)
    tfds.builder_cls("glue")(config="mrpc", data_dir=tmp_path / "x").info.features.save_config(
        folder
    )
    splits = [{"name": s, "shardLengths": ["5"]} for s in ("train", "validation", "test")]
    info = {"name": "glue", "version": "2.0.0", "fileFormat": "tfrecord", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def test_tfds_gives_the_examples_of_the_tsv(tmp_path):
    rows = [(f'" one {i}', f"two {i}", i % 2) for i in range(5)]
    (tmp_path / "MRPC").mkdir()
    lines = ["\t".join(glue.TASKS["mrpc"].header), *(f"{y}\t1\t2\t{a}\t{b}" for a, b, y in rows)]
    for file in ("train.tsv", "dev.tsv"):
        (tmp_path / "MRPC" / file).write_text("\n".join(lines), encoding="utf-8-sig")

    folder = write_mrpc_as_tfds(tmp_path, rows)

    expected = [(f"{a}|{b}", y) for a, b, y in rows]
    assert examples(tmp_path, name="glue/mrpc") == examples(tmp_path / "MRPC") == expected
    assert examples(tmp_path / "tfds", "validation", name="glue/mrpc") == expected
    assert "test" not in open_catalog(DataSpec(path=str(folder), tokenizer=Bytes())).splits

    (tmp_path / "MRPC/dev.tsv").write_text("\n".join([*lines[:2], "1\tshort"]))
    with pytest.raises(InputError, match=r"dev.tsv, line 3"):
        examples(tmp_path / "MRPC")


@pytest.mark.parametrize(("other", "label"), [("1", "NaN"), ("0", "#DIV/0!"), ("yes", "#N/A")])
def test_a_missing_value_is_not_a_class(other, label, tmp_path):
    (tmp_path / "a.csv").write_text(table([("a", other), ("b", label)]))
    with pytest.raises(InputError, match=r"a\.csv, line 3: .* missing"):
        examples(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "labels", [("0", "1.000000e+00", "\uff11"), ("none", "some", "Some")], ids=["numbers", "words"]
)
def test_labels_that_look_odd_and_are_sound(labels, tmp_path):
    (tmp_path / "a.csv").write_text(table(list(zip("abc", labels, strict=True))), encoding="utf-8")
    assert examples(tmp_path / "a.csv") == [("a", 0), ("b", 1), ("c", 1)]
