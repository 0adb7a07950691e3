"""Further test sets, and words for classes."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics
from etils import epath
from helpers import encode, tiny_config, write_photos
from PIL import Image
from shifts import OBJECTNET, WNIDS, A, R, write_shifts

from ed_jax import InputError
from ed_jax.data import loader
from ed_jax.data.extra_tests import SHIFTS, open_extra_tests
from ed_jax.data.images import ImagePipeline
from ed_jax.data.readers.class_names import readable_names
from ed_jax.data.spec import DataSpec
from ed_jax.pretrained.zero_shot import read_templates
from ed_jax.tasks.classification import Classification, class_scores
from ed_jax.training import sharding
from ed_jax.training.scores import example_metrics, summarize
from ed_jax.training.train import prepare


def swatch(number):
    """Makes an image file whose colour spells a class's number."""
    return encode(Image.new("RGB", (6, 6), (number // 100, number % 100, 0)))


@dataclasses.dataclass(frozen=True)
class Oracle(Classification):
    """Reads the class from a swatch's colour, but likes the class `decoy` even more."""

    decoy: int = -1

    def prepare(self, inputs):
        return inputs[:, 0, 0].astype(jnp.int32)

    def embed(self, variables, pixels):
        return 100 * pixels[:, 0] + pixels[:, 1]

    def predict(self, variables, numbers):
        return jax.nn.one_hot(numbers, 1000) + 2 * jax.nn.one_hot(self.decoy, 1000)[None]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_shifts(tmp_path_factory.mktemp("shifts"), swatch)


@pytest.mark.parametrize(
    ("name", "classes", "decoy"),
    [
        ("imagenet_v2", range(1000), -1),
        ("imagenet_sketch", range(1000), -1),
        ("imagenet_r", R, 2),
        ("imagenet_a", A, 2),
        ("objectnet", sorted(i for numbers in OBJECTNET.values() for i in numbers), 2),
    ],
)
def test_each_shift_maps_its_classes(name, classes, decoy, root):
    test = open_extra_tests(name, str(root), WNIDS, DataSpec())[0][name]
    assert sorted(i for group in test.groups for i in group) == list(classes)
    rows = sharding.by_row(sharding.data_mesh())
    batches = loader.evaluation_batches(test.source, ImagePipeline(2), rows, batch_size=500)
    task = Oracle(decoy)
    metrics = example_metrics(task, {}, batches, test.groups)
    scores = summarize(task, metrics, task.score_names)
    assert (scores["accuracy"], scores["examples"]) == (1, SHIFTS[name].num_classes)
    assert test.border == (2 if name == "objectnet" else 0)


def test_a_border_is_cut_before_resizing():
    framed = Image.new("RGB", (8, 8), "red")
    framed.paste("blue", (2, 2, 6, 6))

    class ListSource(list):
        describe = str

    image, _ = ImagePipeline(2, border=2).read(ListSource([(encode(framed), 0)]), 0)
    assert (image == (0, 0, 255)).all()


def test_absent_and_incomplete_sets(root, tmp_path):
    def open_listing(listing, classes=WNIDS):
        return open_extra_tests(listing, str(tmp_path), classes, DataSpec())

    assert open_listing("imagenet_a, mine=/no/such")[0] == {"imagenet_a": None, "mine": None}
    shutil.copytree(root / "imagenet-r", tmp_path / "imagenet-r")
    with pytest.raises(InputError, match="1,000 classes"):
        open_listing("imagenet_r", ["cat", "dog"])
    shutil.rmtree(tmp_path / "imagenet-r" / WNIDS[0])
    with pytest.raises(InputError, match=r"has 200 classes, but .* has 199"):
        open_listing("imagenet_r")
    with pytest.raises(InputError, match="NAME=PATH"):
        open_listing("/only/a/path")


def test_what_a_further_set_leaves_out_is_said(tmp_path):
    for name in ("day", "night"):
        write_photos(tmp_path / name)
    (tmp_path / "night/cat/1.pdf").write_bytes(b"x")
    keys = {"data.path": tmp_path / "day", "data.extra_tests": f"night={tmp_path / 'night'}"}
    trainer = prepare(tiny_config(keys | {"data.image_size": 8}))
    assert "night: Files that are not read as images" in trainer.report.introduction


def test_a_users_own_set_follows_class_names(tmp_path):
    listing = f"night={write_photos(tmp_path, ('cat', 'bee'), count=1)}"
    source = open_extra_tests(listing, "", ("ant", "bee", "cat"), DataSpec())[0]["night"].source
    assert {source.describe(i).split("/")[-2]: source[i][1] for i in (0, 1)} == {"bee": 1, "cat": 2}
    with pytest.raises(InputError, match="'cat', which the model lacks"):
        open_extra_tests(listing, "", ("ant", "bee"), DataSpec())


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_match_scikit_learn(classes):
    rng = np.random.default_rng(classes)
    actual = rng.integers(classes, size=99)
    predicted = np.where(rng.random(99) < 0.5, actual, rng.integers(classes, size=99))
    counts = (np.bincount(x) for x in (actual, predicted, actual[actual == predicted]))
    average = "binary" if classes == 2 else "macro"
    scores = {name: x for name, x in class_scores(*counts).items() if "balanced" not in name}
    assert scores == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(actual, predicted),
            "f1": sklearn.metrics.f1_score(actual, predicted, average=average),
            "matthews": sklearn.metrics.matthews_corrcoef(actual, predicted),
        }
    )


@pytest.mark.parametrize(
    "content",
    [
        "tench\r\n\r\nwhite_shark\r\n",
        "n02 white shark, Carcharodon\nn01 tench, Tinca tinca\n",
        "id,name\nn01,tench\nn02,white shark",
        '"id","name"\n"n01","tench, Tinca tinca"\n"n02","white shark"',
        '"tench, Tinca tinca"\nwhite shark',
        "N01,tench\nn02,white shark",
        json.dumps(["tench", "white shark"]),
        json.dumps({"n02": "white shark", "n01": "tench"}),
        json.dumps({"0": ["n01", "tench"], "1": ["n02", "white_shark"]}),
        json.dumps({"id2label": {"1": "white shark, man-eater", "0": "tench"}}),
    ],
)
def test_files_of_class_names(content, tmp_path):
    path = epath.Path(tmp_path / "names")
    path.write_bytes(content.encode("utf-8-sig"))
    assert readable_names(("n01", "n02"), path) == ("tench", "white shark")
    with pytest.raises(InputError, match="names"):
        readable_names(("n01", "n02", "n03", "n04"), path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.txt", "n01 tench\nn02 shark\nn33 ray", "no name for the class 'n03'"),
        ("a.csv", "n01,tench\nn02,\nn03,ray", "no name for the class 'n02'"),
        ("a.json", "3", "has 0 names"),
        ("a.json", '["tench", null, "ray"]', "no name for the class 'n02'"),
        ("a.json", '```json\n["tench", "shark", "ray"]\n```', "not valid JSON"),
    ],
)
def test_a_class_without_a_name_is_refused(file, content, message, tmp_path):
    path = epath.Path(tmp_path / file)
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        readable_names(("n01", "n02", "n03"), path)


def test_classes_that_differ_in_case_keep_their_own_names(tmp_path):
    path = epath.Path(tmp_path / "a.txt")
    path.write_text("a small a\nA capital a")
    assert readable_names(("A", "a"), path) == ("capital a", "small a")


@pytest.mark.parametrize("keys", [("", ""), ("n01,", "n02,"), ("n01\t", '"n02";')])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_quoted_name_may_hold_quotes_and_line_breaks(keys, end, tmp_path):
    content = f'{keys[0]}"7"" record"{end}{keys[1]}"white{end}shark"{end}'
    path = epath.Path(tmp_path / "a.csv")
    path.write_bytes(content.encode())
    assert readable_names(("n01", "n02"), path) == ('7" record', "white shark")


def test_a_listed_name_may_begin_with_a_number(tmp_path):
    path = epath.Path(tmp_path / "a.txt")
    path.write_text("1 star\n2 stars\n3 stars")
    assert readable_names(("0", "1", "2"), path) == ("1 star", "2 stars", "3 stars")


def test_prompts_need_words_and_a_gap(tmp_path):
    with pytest.raises(InputError, match=r"data\.class_names"):
        readable_names(("0", "1"))
    (tmp_path / "t.txt").write_text("a {}\n\nno gap\n")
    with pytest.raises(InputError, match=r"t\.txt, line 3"):
        read_templates(str(tmp_path / "t.txt"))
