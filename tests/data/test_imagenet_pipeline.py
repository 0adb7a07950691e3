"""The ImageNet recipes' pipeline: its crops, its RandAugment, and reading it for days."""

import dataclasses
import errno
import pathlib
import pickle

import numpy as np
import pillow_randaugment
import pytest
from helpers import assert_same, encode, write_photos, write_tfds
from PIL import Image
from scipy import stats
from sklearn.datasets import load_sample_images

from ed_jax import InputError, storage
from ed_jax.data import crops, images, jpeg, loader, workers
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batches
from ed_jax.data.randaugment import OPERATIONS
from ed_jax.data.readers.class_names import distinct_names, readable_names
from ed_jax.data.readers.tfrecords import TFRecordFiles
from ed_jax.data.spec import DataSpec

PHOTO = Image.fromarray(load_sample_images().images[0])
OPENCV = ImagePipeline(224, inception_crop=True, crop_sampler="tensorflow")


@dataclasses.dataclass
class OnePhoto:
    """A source with a single example."""

    content: bytes

    def __getitem__(self, index):
        return self.content, 0

    def describe(self, index):
        return "the photo"


def read(pipeline, content, seed=0):
    return pipeline.read(OnePhoto(content), 0, np.random.default_rng(seed))[0].astype(float)


def by_pillow(content, seed=0):
    """Crops with Pillow, which is the route that an already decoded image takes."""
    return read(OPENCV, images.decode_image(content), seed)


def crop_sizes(sampler, size, min_area, count=3000):
    """Draws crops, checks that they lie within the image, and returns their widths and heights."""
    rng = np.random.default_rng(0)
    boxes = np.array([sampler(size, min_area, rng) for _ in range(count)])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= size).all()
    return boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]


def test_tensorflows_crops_have_a_median_area_of_three_tenths():
    widths, heights = crop_sizes(crops.tensorflow_box, (500, 375), 0.05)
    assert np.median(widths * heights) / 500 / 375 == pytest.approx(0.30, abs=0.025)
    for size in ((1, 1), (2, 900), (900, 3)):
        assert min(map(np.min, crop_sizes(crops.tensorflow_box, size, 0.05, 20))) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("size", [(500, 375), (300, 700)])
def test_they_are_distributed_as_tensorflows_own(size):
    tf = pytest.importorskip("tensorflow")

    def tensorflows_crop_size(seed):
        _, crop_size, _ = tf.image.stateless_sample_distorted_bounding_box(
            (*size[::-1], 3),
            tf.zeros((0, 0, 4)),
            (seed, 0),
            area_range=(0.05, 1),
            min_object_covered=0.0,
            use_image_if_no_bounding_boxes=True,
        )
        return crop_size

    theirs = np.array([tensorflows_crop_size(seed) for seed in range(3000)])
    widths, heights = crop_sizes(crops.tensorflow_box, size, 0.05)
    assert stats.ks_2samp(widths * heights, theirs[:, 0] * theirs[:, 1]).pvalue > 1e-3
    assert stats.ks_2samp(widths / heights, theirs[:, 1] / theirs[:, 0]).pvalue > 1e-3


def test_where_no_crop_fits_torchvision_takes_the_widest_allowed():
    rng = np.random.default_rng(0)
    assert crops.torchvision_box((900, 300), 0.9, rng) == (250, 0, 650, 300)
    assert crops.torchvision_box((300, 900), 0.9, rng) == (0, 250, 300, 650)
    widths, heights = crop_sizes(crops.torchvision_box, (400, 400), 0.9)
    assert 0.89 < (widths * heights).min() / 400**2 < 0.91


@pytest.mark.parametrize("level", [0.3, 1.0, 2.0])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_opencv_is_pillows(name, level):
    assert list(OPERATIONS) == list(pillow_randaugment.OPERATIONS)
    faded = PHOTO.resize((224, 224)).point(lambda x: x // 2 + 9)
    for image in (faded, faded.resize((300, 200)).convert("L"), Image.new("RGB", (9, 9))):
        for seed in range(3):
            pillow_rng = np.random.default_rng(seed)
            opencv_rng = np.random.default_rng(seed)
            expected = pillow_randaugment.OPERATIONS[name](image, level, pillow_rng)
            actual = OPERATIONS[name](np.atleast_3d(image), level, opencv_rng)
            differences = np.atleast_3d(actual) - np.atleast_3d(expected).astype(int)
            # A tie between two pixels may fall either way, and Pillow leaves the edge unsharpened.
            assert np.mean(np.abs(differences) > 2) < 0.04
            assert pillow_rng.random() == opencv_rng.random()


@pytest.mark.parametrize(("scale", "mode"), [(0.3, "RGB"), (1, "RGB"), (1, "L"), (5, "RGB")])
def test_opencvs_crop_is_pillows_within_a_few_levels(scale, mode):
    image = PHOTO.resize((int(640 * scale), int(427 * scale))).convert(mode)
    content = encode(image, "JPEG", quality=92)
    for seed in range(6):
        gaps = read(OPENCV, content, seed) - by_pillow(content, seed)
        assert 0 < np.abs(gaps).mean() < 6 and abs(gaps.mean()) < 0.5


@pytest.mark.parametrize("side", [400, 700, 1500, 5000])
def test_opencv_antialiases(side):
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (side, side // 2)))
    whole = dataclasses.replace(OPENCV, min_area=0.99)
    assert read(whole, encode(stripes, "JPEG", quality=100)).std() < 20  # Unfiltered, it is 74.


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_stopping_below_the_crop_changes_no_pixel(options, monkeypatch):
    files = [encode(PHOTO.resize(size), "JPEG", **options) for size in ((333, 217), (1501, 1003))]
    stopped_early = [read(OPENCV, content, seed) for content in files for seed in range(8)]
    monkeypatch.setattr(jpeg, "_top_rows", lambda *arguments: b"")
    assert_same(
        stopped_early, [read(OPENCV, content, seed) for content in files for seed in range(8)]
    )


def test_odd_files_are_left_to_pillow():
    turned = Image.Exif()
    turned[0x0112] = 6
    sound = encode(PHOTO, "JPEG")
    files = encode(PHOTO), encode(PHOTO.convert("CMYK"), "JPEG"), encode(PHOTO, "JPEG", exif=turned)
    for content in files:
        np.testing.assert_array_equal(read(OPENCV, content), by_pillow(content))
    for content in (sound[: len(sound) // 2], sound[:40], b""):
        with pytest.raises(InputError, match="Cannot read the photo"):
            read(OPENCV, content)


@pytest.mark.thorough
def test_a_batch_is_the_same_in_pieces(tmp_path, monkeypatch):
    photos = load_dataset(DataSpec(path=str(write_photos(tmp_path)))).splits["train"]
    plan = Batches(photos, dataclasses.replace(OPENCV, size=8), 16, np.arange(8, 16))
    monkeypatch.setattr(workers, "PIECE_BYTES", 3 * 8 * 8 * 3)
    from_pieces = list(loader._host_batches(plan, 1, range(3, 6), num_workers=2))
    assert_same(from_pieces, [plan.for_training(1, step) for step in range(3, 6)])


def test_a_passing_fault_of_the_disk_is_outlasted(tmp_path, monkeypatch):
    photos = load_dataset(DataSpec(path=str(write_photos(tmp_path)))).splits["train"]
    expected = photos[0]
    read_bytes = pathlib.Path.read_bytes
    faults = []

    def flaky(path):
        if faults:
            raise OSError(faults.pop(), "the server is away")
        return read_bytes(path)

    monkeypatch.setattr(pathlib.Path, "read_bytes", flaky)
    monkeypatch.setattr(storage, "_PAUSES", (0, 0))
    faults += [errno.EIO, errno.ESTALE]
    assert photos[0] == expected
    for lasting in ([errno.EIO] * 3, [errno.ENOENT]):
        faults += lasting
        with pytest.raises(InputError, match=r"Cannot read .*png .*is away"):
            photos[0]


def test_workers_get_the_offsets_of_tfrecords(tmp_path, monkeypatch):
    paths = sorted(map(str, write_tfds(tmp_path, "tfrecord").glob("*train*")))
    records = TFRecordFiles(paths, [7, 3])
    copy = pickle.loads(pickle.dumps(records))
    monkeypatch.delattr(TFRecordFiles, "_index")
    assert [copy[i] for i in range(10)] == [records[i] for i in range(10)]


def test_classes_that_share_a_name_get_their_own(tmp_path):
    names = {
        "n02012849": "crane",
        "n03126707": "crane",
        "n0": "maillot",
        "n1": "maillot, tank suit",
        "n2": "Cardigan, Cardigan Welsh corgi",
        "n3": "cardigan",
        "n4": "tench, Tinca tinca",
    }
    path = storage.as_path(tmp_path / "names.json")
    storage.write_json(path, names)
    assert distinct_names(list(names), path) == (
        "crane bird", "construction crane", "maillot", "tank suit", "Cardigan Welsh corgi",
        "cardigan", "tench",
    )  # fmt: skip
    assert readable_names(list(names), path)[:2] == ("crane", "crane")
    with pytest.raises(InputError, match="2 classes are called 'a b'"):
        distinct_names(["a_b", "A b"], None)


def test_imagenets_homonyms_are_told_apart_without_synonyms(tmp_path):
    names = {"n02113186": "Cardigan", "n02963159": "cardigan", "638": "maillot", "639": "maillot"}
    path = storage.as_path(tmp_path / "names.json")
    storage.write_json(path, names)
    told_apart = ("Cardigan Welsh corgi", "cardigan", "maillot", "tank suit")
    assert distinct_names(list(names), path) == told_apart
