"""Image files, class folders and augmentation."""

import jax
import numpy as np
import pytest
from helpers import encode, write_photos
from PIL import Image

from ed_jax import InputError
from ed_jax.data import augment, crops, randaugment
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline, decode_image
from ed_jax.data.sources import ArraySource
from ed_jax.data.spec import DataSpec

# Four flat quadrants, which survive JPEG and palettes.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
PIXELS = COLOURS.repeat(16, axis=0).repeat(24, axis=1)
PHOTO = Image.fromarray(PIXELS)
WHITE = np.full_like(PIXELS, 255)
GREY = np.asarray(PHOTO.convert("L"))


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # Stored turned a quarter anticlockwise.
    return encode(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=exif, quality=98, subsampling=0)


FILES = {
    "CMYK": (encode(PHOTO.convert("CMYK"), "JPEG", quality=98), PIXELS),
    "palette": (encode(PHOTO.quantize(4)), PIXELS),
    "GIF": (encode(PHOTO, "GIF"), PIXELS),
    "opaque alpha": (encode(PHOTO.convert("RGBA")), PIXELS),
    "transparent": (encode(Image.new("RGBA", (48, 32), (9, 9, 9, 0))), WHITE),
    "transparent palette": (encode(Image.new("P", (48, 32)), transparency=0), WHITE),
    "EXIF rotation": (rotated(), PIXELS),
    "grey": (encode(Image.fromarray(GREY), "JPEG", quality=98), np.dstack([GREY] * 3)),
    "grey with alpha": (encode(PHOTO.convert("LA")), np.dstack([GREY] * 3)),
    "16 bits": (encode(Image.fromarray(GREY.astype(np.uint16) * 257)), np.dstack([GREY] * 3)),
    "float": (encode(Image.fromarray(GREY / np.float32(255)), "TIFF"), np.dstack([GREY] * 3)),
}


@pytest.mark.parametrize("kind", FILES)
def test_decodes_to_the_right_rgb(kind):
    content, expected = FILES[kind]
    np.testing.assert_allclose(np.asarray(decode_image(content), int), expected, atol=3)


@pytest.mark.parametrize("content", [b"", b"<html>", encode(PHOTO, "JPEG")[:-40]])
def test_an_unreadable_image_is_named(tmp_path, content):
    write_photos(tmp_path / "train")
    write_photos(tmp_path / "test", ["bee"], 1)
    (tmp_path / "test/bee/0.png").write_bytes(content)
    source = load_dataset(DataSpec(path=str(tmp_path))).splits["test"]
    with pytest.raises(InputError, match=r"Cannot read .*test/bee/0\.png"):
        ImagePipeline(8).read(source, 0)


def test_stray_files_are_ignored_and_odd_names_read(tmp_path):
    root = write_photos(tmp_path / "my photos [2]")
    (root / "ant/0.png").rename(root / "ant/é 0.JPEG")
    (root / "bee/more").mkdir()
    (root / "bee/1.png").rename(root / "bee/more/1.PNG")
    for stray in (
        ".DS_Store",
        "notes.txt",
        "ant/._1.png",
        "ant/Thumbs.db",
        "__MACOSX/ant/1.png",
        ".git/a.png",
    ):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_bytes(b"junk")
    dataset = load_dataset(DataSpec(path=str(root)))
    examples = [ImagePipeline(8).read(s, i) for s in dataset.splits.values() for i in range(len(s))]
    assert dataset.class_names == ("ant", "bee", "cat") and len(examples) == 18
    assert all(image.mean(axis=(0, 1)).argmax() == label for image, label in examples)


def test_labels_follow_class_names(tmp_path):
    write_photos(tmp_path / "Train")
    write_photos(tmp_path / "val", ["cat"])
    test = load_dataset(DataSpec(path=str(tmp_path))).splits["test"]
    assert {test[i][1] for i in range(len(test))} == {2}
    write_photos(tmp_path / "val", ["cow"])
    with pytest.raises(InputError, match="'cow', which the training split lacks"):
        load_dataset(DataSpec(path=str(tmp_path)))


def test_a_folder_without_classes_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"CLASS/photo\.jpg"):
        load_dataset(DataSpec(path=str(write_photos(tmp_path) / "ant")))


def test_every_real_photo_decodes(large_data, tmp_path):
    for photo in large_data("imagenet_sample").glob("images/*"):
        (tmp_path / photo.stem).mkdir()
        (tmp_path / photo.stem / photo.name).symlink_to(photo)
    splits = load_dataset(DataSpec(path=str(tmp_path))).splits
    shapes = [ImagePipeline(32).read(s, i)[0].shape for s in splits.values() for i in range(len(s))]
    assert shapes == [(32, 32, 3)] * 1000


def test_evaluation_takes_the_central_square():
    pixels = np.zeros((1, 40, 60, 3), np.uint8)
    pixels[0, 9:31, 19:41] = 200
    source = ArraySource(pixels, np.zeros(1), "test")
    np.testing.assert_array_equal(ImagePipeline(10, central_fraction=0.5).read(source, 0)[0], 200)
    assert ImagePipeline(10).read(source, 0)[0].mean() == pytest.approx(200 * 22**2 / 40**2, abs=2)


def test_inception_boxes():
    rng = np.random.default_rng(0)
    boxes = np.array([crops.inception_box((300, 300), 0.05, rng) for _ in range(2000)])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    areas = widths * heights / 300**2
    assert boxes.min() >= 0 and boxes.max() <= 300
    assert 0.05 <= areas.min() < 0.06 and areas.max() > 0.9
    assert np.abs(np.log(widths / heights)).max() == pytest.approx(np.log(4 / 3), abs=0.01)
    assert crops.inception_box((1000, 10), 0.5, rng) == (495, 0, 505, 10)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_randaugment_operation_changes_a_copy(mode):
    image = np.atleast_3d(PHOTO.convert(mode)).copy()
    before = np.array(image)

    def apply(operation, level):
        return np.atleast_3d(operation(image, level, np.random.default_rng(0)))

    for name, operation in randaugment.OPERATIONS.items():
        for level in (0, 1, 3):
            assert apply(operation, level).shape == before.shape
        changed = (apply(operation, 0.6) != before).any()
        assert changed or (name, mode) == ("color", "L"), name
    np.testing.assert_array_equal(image, before)


def test_shifts_flips_and_normalisation():
    keys = jax.random.split(jax.random.key(0), 400)
    dot = np.zeros((7, 7, 1), np.uint8)
    dot[3, 3] = 1
    shifted = jax.jit(jax.vmap(lambda key: augment.pad_and_crop(dot, key, 2)))(keys)
    assert set(map(tuple, np.argwhere(shifted)[:, 1:3])) == {
        (y, x) for y in range(1, 6) for x in range(1, 6)
    }
    flipped = np.asarray(jax.jit(jax.vmap(lambda key: augment.random_flip(COLOURS, key)))(keys))
    mirrored = (flipped == COLOURS[:, ::-1]).all(axis=(1, 2, 3))
    assert 0.4 < mirrored.mean() < 0.6 and (flipped[~mirrored] == COLOURS).all()
    expected = (COLOURS / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(
        augment.normalize(COLOURS, (0.1, 0.2, 0.3), (0.5,)), expected, atol=1e-6
    )
