"""The work of the image pipeline in torchvision and in tf.data, to time it against them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ed_jax.data.images import ImagePipeline

Pass = Callable[[], Any]  # Reads every file once, in batches.


def torchvision_pass(files: list[str], pipeline: ImagePipeline, batch_size: int) -> Pass:
    """Builds torchvision's fastest form, which crops uint8 tensors and augments Pillow's images."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    augment = v2.RandAugment(pipeline.randaugment_ops, magnitude=30)
    rng = np.random.default_rng(0)

    def read(file: str) -> Any:
        image = decode_image(file, "RGB")
        _, height, width = image.shape
        left, top, right, bottom = map(int, pipeline.random_box((width, height), rng))
        image = v2.functional.resize(image[:, top:bottom, left:right], [pipeline.size] * 2)
        if pipeline.randaugment_ops:
            image = v2.functional.pil_to_tensor(augment(v2.functional.to_pil_image(image)))
        return image

    batches = [files[start : start + batch_size] for start in range(0, len(files), batch_size)]
    return lambda: [torch.stack([read(file) for file in batch]) for batch in batches]


def tf_data_pass(files: list[str], pipeline: ImagePipeline, batch_size: int) -> Pass:
    """Builds a pass that, like big_vision, decodes only the crop and does not antialias."""
    import tensorflow as tf

    operations = _tf_operations(tf, pipeline.size)

    def read(file: Any) -> Any:
        content = tf.io.read_file(file)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros((0, 0, 4)),
            area_range=(pipeline.min_area, 1),
            min_object_covered=0.0,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), 3)
        image = tf.cast(tf.image.resize(crop, [pipeline.size] * 2), tf.uint8)
        for _ in range(pipeline.randaugment_ops):
            choice = tf.random.uniform((), 0, len(operations), tf.int32)
            branches = [lambda f=f, x=image: tf.saturate_cast(f(x), tf.uint8) for f in operations]
            image = tf.ensure_shape(tf.switch_case(choice, branches), image.shape)
        return image

    data = tf.data.Dataset.from_tensor_slices(files).map(read).batch(batch_size)
    return lambda: list(data.as_numpy_iterator())


def _tf_operations(tf: Any, side: int) -> list[Callable[[Any], Any]]:
    """Returns TensorFlow functions that do the work of `randaugment.OPERATIONS` at magnitude 10."""

    def to_float(x: Any) -> Any:
        return tf.cast(x, tf.float32)

    def away_from(other: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: 1.9 * to_float(x) - 0.9 * other(to_float(x))

    def warp(*matrix: float) -> Callable[[Any], Any]:
        return lambda x: tf.raw_ops.ImageProjectiveTransformV3(
            images=x[None],
            transforms=tf.constant([[*matrix, 0, 0]], tf.float32),
            output_shape=(side, side),
            fill_value=128.0,
            interpolation="NEAREST",
        )[0]

    def autocontrast(x: Any) -> Any:
        low = to_float(tf.reduce_min(x, (0, 1)))
        high = to_float(tf.reduce_max(x, (0, 1)))
        return (to_float(x) - low) * (255 / tf.maximum(high - low, 1))

    def equalize(x: Any) -> Any:
        equalized = []
        for channel in tf.unstack(tf.cast(x, tf.int32), axis=-1):
            histogram = tf.math.bincount(channel, minlength=256)
            lookup_table = 255 * tf.cumsum(histogram) // side**2
            equalized.append(tf.gather(lookup_table, channel))
        return tf.stack(equalized, axis=-1)

    weights = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
    blur_kernel = np.tile(weights.reshape(3, 3, 1, 1), (3, 1))

    def blur(x: Any) -> Any:
        return tf.nn.depthwise_conv2d(x[None], blur_kernel, (1, 1, 1, 1), "SAME")[0]

    hole = np.zeros((side, side, 1), bool)
    hole[:80, :80] = True
    return [
        autocontrast,
        equalize,
        lambda x: 255 - x,  # Invert.
        warp(0.87, -0.5, 70, 0.5, 0.87, -41),  # Rotate.
        lambda x: tf.bitwise.bitwise_and(x, 0xF0),  # Posterize.
        lambda x: tf.where(x <= 255, x, 255 - x),  # Solarize.
        lambda x: tf.where(x < 128, x + 110, x),  # Solarize by adding.
        away_from(tf.image.rgb_to_grayscale),  # Colour.
        away_from(tf.reduce_mean),  # Contrast.
        lambda x: 1.9 * to_float(x),  # Brightness.
        away_from(blur),  # Sharpness.
        warp(1, 0.3, 0, 0, 1, 0),  # Shear along x.
        warp(1, 0, 0, 0.3, 1, 0),  # Shear along y.
        warp(1, 0, 100, 0, 1, 0),  # Translate along x.
        warp(1, 0, 0, 0, 1, 100),  # Translate along y.
        lambda x: tf.where(hole, np.uint8(128), x),  # Cut out.
    ]
