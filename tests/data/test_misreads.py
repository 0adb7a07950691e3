"""Trees, arrays and labels that could be misread: each is read right, named, or refused."""

import os

import numpy as np
import pytest
from helpers import Bytes, encode
from PIL import Image
from text_rows import read_rows

from ed_jax import InputError, storage
from ed_jax.data.classes import outputs_for
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import decode_image
from ed_jax.data.readers.class_names import readable_names
from ed_jax.data.spec import DataSpec

PHOTO = encode(Image.new("RGB", (4, 4)))


def tree(root, folders, suffix=".png"):
    for folder in folders.split(","):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            (root / folder / f"{number}{suffix}").write_bytes(PHOTO)


def load(path, **options):
    return load_dataset(DataSpec(path=str(path), validation_fraction=0, **options))


def under(tops, classes="cat,dog"):
    return ",".join(f"{top}/{name}" for top in tops.split(",") for name in classes.split(","))


@pytest.mark.parametrize(
    ("folders", "classes", "tested", "named"),
    [
        (under("Training Set,Test Set"), "cat,dog", 10, ""),
        (under("seg_train,seg_test") + ",seg_pred", "cat,dog", 10, "seg_pred"),
        (under("trainset,valSet"), "cat,dog", 10, ""),
        (under("cat,dog", "train,test"), "cat,dog", 10, ""),
        (under("train") + ",test/Cat,test/DOG", "cat,dog", 10, ""),
        (under("train,eval"), "cat,dog", 2, "eval"),
        (under("train,test,test_hard"), "cat,dog", 10, "test_hard"),
        (under("train") + ",test", "cat,dog", 2, "5 images in test/"),
        ("bus,car,train", "bus,car,train", 3, "train (4)"),
        ("car,test tube,train", "car,test tube,train", 3, ""),
        ("cat/images,dog/images", "cat,dog", 2, ""),
        ("cat/tabby,cat/siamese,dog/pug,.", "cat,dog", 3, "0.png"),
    ],
)
def test_a_tree_is_read_by_its_shape(folders, classes, tested, named, tmp_path):
    tree(tmp_path, folders)
    dataset = load(tmp_path, stratify=True)
    assert (",".join(dataset.class_names), len(dataset.splits["test"])) == (classes, tested)
    assert named in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (under("train,val,validation"), "both val and validation"),
        (under("train_a,train_b"), "both train_a and train_b"),
        ("train,test", "look like splits"),
        (under("bus,car,train", "day,night"), "bus, car, train could be classes.*day, night"),
        (under("fold1,fold2"), "fold1, fold2 could be classes.*cat, dog"),
    ],
)
def test_a_tree_with_two_readings_is_refused_and_the_advice_works(folders, message, tmp_path):
    tree(tmp_path, folders)
    with pytest.raises(InputError, match=message):
        load(tmp_path)
    assert set(load(tmp_path, folders="classes").class_names) == set(os.listdir(tmp_path))


@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_what_is_passed_over_is_named(target, tmp_path):
    root = tmp_path / "p"
    tree(root, "cat,dog," + os.fsdecode(b"caf\xe9"))
    tree(root, "fox,cat", ".raw")
    os.symlink(target, root / "cat/again")
    (root / "owl").mkdir()
    dataset = load(root)
    assert sum(map(len, dataset.splits.values())) == 15
    notes = " ".join(dataset.notes).encode().decode()
    assert all(
        part in notes
        for part in ("fox/ (5 .raw)", "cat/ (5 .raw)", "cat/again", "owl/", r"caf\xe9")
    )


def test_a_damaged_exif_block_still_turns_the_photo():
    entries = b"\x12\x01\x03\x00\x01\0\0\0\x06\0\0\0" + b"\x1a\x01\x02\x00\x03\0\0\0ab\0\0"
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + b"\0\0\0\0"
    photo = Image.new("RGB", (12, 9))
    assert decode_image(encode(photo, "JPEG", exif=exif)).size == (9, 12)
    assert decode_image(encode(photo, "PNG", exif=b"Exif\0\0junk")).size == (12, 9)


@pytest.mark.parametrize(("dtype", "top"), [("f4", 255), ("f4", 4000), ("i4", 255), ("i4", 10**6)])
def test_a_tiff_whose_white_is_unknown_is_refused(dtype, top):
    levels = np.linspace(0, top, 16).reshape(4, 4).astype(dtype)
    with pytest.raises(InputError, match="which is white"):
        decode_image(encode(Image.fromarray(levels), "TIFF"))


def arrays(path, **labels):
    inputs = {f"x{key[1:]}": np.ones((len(y), 2)) for key, y in labels.items()}
    np.savez(path / "a.npz", **inputs, **{key: np.asarray(y) for key, y in labels.items()})
    return path / "a.npz"


PETS = ["cat", "dog"] * 5


@pytest.mark.parametrize("mark", ["nan", "NaN", "", "?", "<NA>"])
def test_a_mark_for_a_missing_label_is_no_class(mark, tmp_path):
    with pytest.raises(InputError, match=r"example 10 .* missing"):
        load(arrays(tmp_path, y=[*PETS, mark]))
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"a,{y}\n" for y in [*PETS, mark]))
    with pytest.raises(InputError, match=r"line 12: .* missing"):
        load(tmp_path / "a.csv", tokenizer=Bytes())


def test_a_doubtful_class_and_unused_arrays_are_announced(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        x_train=np.ones((11, 2)),
        y_train=[*PETS, "None"],
        x_test=np.ones((3, 2)),
        extra=[1],
    )
    notes = " ".join(load(tmp_path / "a.npz").notes)
    assert "trained as classes: None" in notes and "x_test, extra" in notes
    assert "label 255 are unused" in " ".join(load(arrays(tmp_path, y=[0, 1, 255] * 9)).notes)


def test_held_out_labels_meet_trainings_by_name(tmp_path):
    dataset = load(arrays(tmp_path, y_train=PETS, y_test=["Dog", " cat"]))
    assert dataset.splits["test"].labels.tolist() == [1, 0]
    with pytest.raises(InputError, match="no label 'Dgo'"):
        load(arrays(tmp_path, y_train=PETS, y_test=["Dgo", "cat"]))
    days = np.array(["2020-01-01", "2021-01-01"] * 5, "datetime64[D]")
    assert load(arrays(tmp_path, y=days)).class_names == ("2020-01-01", "2021-01-01")


@pytest.mark.parametrize("hidden", ["-1", "", "?", None])
def test_a_split_without_labels_is_not_scored(hidden, tmp_path):
    for name, count in (("train", 10), ("dev", 4)):
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "a,0\nb,1\n" * (count // 2))
    (tmp_path / "test.csv").write_text(
        "text\na\nb\n" if hidden is None else f"text,label\na,{hidden}\n"
    )
    folder = tmp_path / "arrays"
    folder.mkdir()
    path = arrays(folder, y_train=[0, 1] * 5, y_val=[0, 1] * 2, y_test=[hidden or np.nan] * 7)
    for dataset in (load(tmp_path, tokenizer=Bytes()), load(path)):
        assert len(dataset.splits["test"]) == 4 and "has no labels" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("text,category,sentiment", "category or sentiment"),
        ("text,class,target", "class or target"),
        ("a,b,label", "data.text_columns"),
    ],
)
def test_two_candidates_for_a_column_are_asked_about(header, message, tmp_path):
    (tmp_path / "a.csv").write_text(header + "\na,0,0\nb,1,1" * 5)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.csv", tokenizer=Bytes())


def test_chosen_columns_are_named_and_scores_are_no_classes(tmp_path):
    rows = "".join(f"a,{i % 2},{i % 26 / 5}\n" for i in range(200))
    (tmp_path / "a.csv").write_text("text,label,category\n" + rows)
    notes = " ".join(load(tmp_path / "a.csv", tokenizer=Bytes()).notes)
    assert "Text: text. Label: label." in notes and "not used: category" in notes
    with pytest.raises(InputError, match="task=regression"):
        load(tmp_path / "a.csv", tokenizer=Bytes(), label_column="category")


@pytest.mark.parametrize(
    ("names", "model", "expected"),
    [
        (["dog", "fox"], ["cat", "Dog", "FOX"], [1, 2]),
        (["great_white", "tench"], ["tench, Tinca tinca", "shark, great white"], [1, 0]),
        (["crane"], ["crane, bird", "crane, machine"], [None]),
        (["0", "10", "2"], [f"thing {n}" for n in range(11)], [0, 10, 2]),
        (["2", "10"], ["0", "1", "10", "2"], [3, 2]),
        (["07"], list(map(str, range(9))), [7]),
        (["cat", "dog"], ["LABEL_0", "LABEL_1"], [None, None]),
        (["5"], ["cat", "dog"], [None]),
    ],
)
def test_classes_are_matched_by_name_or_number(names, model, expected):
    assert outputs_for(names, model) == expected


@pytest.mark.parametrize(
    ("classes", "content", "expected"),
    [
        ("cat dog", "Dog\nCat", "Cat Dog"),
        ("1 10 2", "one\ntwo\nten", "one ten two"),
        ("0 1 10 2 3 4 5 6 7 8 9", "\n".join("abcdefghijk"), "a b k c d e f g h i j"),
        ("0 2", '{"id2label": {"0": "a", "1": "b", "2": "c"}}', "a c"),
        ("N1 n2", '{"n2": "b", "n1": "a"}', "a b"),
    ],
)
def test_a_file_of_names_is_matched_by_name_or_number(classes, content, expected, tmp_path):
    (tmp_path / "names").write_text(content)
    names = readable_names(classes.split(), storage.as_path(tmp_path / "names"))
    assert " ".join(names) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_accent_late_in_a_large_file_decides_its_encoding(encoding, tmp_path):
    rows = ["text,label", *["a film,good", "a film,bad"] * 9000, "il a dit “CAFÉ” à Noël,très bon"]
    (tmp_path / "a.csv").write_bytes("\n".join(rows).encode(encoding))
    assert read_rows(storage.as_path(tmp_path / "a.csv"))[-1] == (
        "il a dit “CAFÉ” à Noël",
        "très bon",
    )
