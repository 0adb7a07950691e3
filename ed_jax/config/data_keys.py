"""The config keys that say which data is read, and how it is split and augmented."""

from ed_jax.config.schema import Section, key

# How images are prepared where neither the user nor pretrained weights say otherwise.
USUAL_PREPROCESSING = {
    "data.central_fraction": 1.0,
    "data.mean": (0.5,),
    "data.std": (0.5,),
    "data.interpolation": "bilinear",
}


class Data(Section):
    """What is read, and how it is split."""

    name: str = key(
        "",
        "The data set is `digits`, `mnist1d`, `modular_division`, `synthetic`, "
        "or one that TFDS names.",
    )
    path: str = key(
        "",
        "The location of the data: arrays, class folders, tables or a TFDS directory.",
        operational=True,
    )
    train_split: str = key(
        "train", "The split to train on, by name or as a slice such as `train[:80%]`."
    )
    validation_split: str = key(
        "",
        "The split to validate on, by name or as a slice. By default it is the data's own "
        "validation split, or else a part of the training split.",
    )
    test_split: str = key("test", "The split to test on, by name or as a slice.")
    validation_fraction: float = key(
        0.1,
        "The share of the data that is held out for validation, if it has no such split.",
        below=1,
    )
    test_fraction: float = key(
        0.2, "The share of the data that is held out for testing, if it has no test split.", below=1
    )
    split: str = key(
        "auto",
        "How the held-out examples are chosen, where the data has no split for them.",
        choices=("auto", "random", "group", "time"),
    )
    group_column: str = key(
        "", "Rows of a table with the same value in this column stay in one split."
    )
    time_column: str = key(
        "", "A table's column of dates or numbers, by which the latest rows are held out."
    )
    folds: int = key(
        0,
        "The number of folds. One fold is then the test set, which overrules `data.test_fraction`. "
        "0 is off.",
        most=100,
    )
    fold: int = key(0, "Which of the `data.folds` is the test set, counted from 0.")
    stratify: bool = key(
        True, "Whether each class, or each range of values, is held out in proportion."
    )
    train_examples: int = key(
        0,
        "Training uses a fixed random subset of this size, or with 0 every example. "
        "`mnist1d` generates up to 200,000.",
    )
    test_examples: int = key(
        0,
        "Testing uses a fixed random subset of this size, or with 0 every example. "
        "`mnist1d` generates up to 200,000.",
    )
    label_noise: float = key(
        0.0, "The share of labels that are redrawn, in every split but the test split.", most=1
    )
    num_classes: int = key(0, "The number of the model's outputs. With 0 it follows the data.")
    folders: str = key(
        "auto",
        "Whether the top folders of a tree of images are classes or splits.",
        choices=("auto", "classes", "splits"),
        operational=True,
    )
    layout: str = key(
        "auto", "The order of the axes, `NHWC` or `NCHW`, for arrays whose shape leaves it open."
    )
    pixel_range: tuple[float, ...] = key(
        (), "The values of black and white, if they are neither 0 and 1 nor 0 and 255."
    )
    shortcut: bool = key(
        False,
        "Whether a picture of a handwritten digit, which reveals the label, is placed above each "
        "image.",
    )
    image_size: int = key(
        0,
        "The side of the square input, in pixels. With 0, pretrained weights decide, and otherwise "
        "arrays keep their size.",
        most=13_000,
    )
    central_fraction: float | None = key(
        None,
        "The share of an image's side that the central crop keeps. By default pretrained weights "
        "decide, and otherwise it is 1.",
        positive=True,
        most=1,
    )
    mean: tuple[float, ...] | None = key(
        None,
        "The mean that is subtracted from pixels in [0, 1]: one value, or one for each channel. By "
        "default pretrained weights decide, and otherwise it is 0.5.",
    )
    std: tuple[float, ...] | None = key(
        None,
        "The standard deviation by which centred pixels are divided: one value, or one for each "
        "channel. By default pretrained weights decide, and otherwise it is 0.5.",
    )
    interpolation: str | None = key(
        None,
        "The filter with which images are resized. By default pretrained weights decide, and "
        "otherwise it is `bilinear`.",
        choices=("bilinear", "bicubic", "nearest", "lanczos"),
    )
    resize: str = key(
        "auto",
        "How an image is made square. `auto` does as pretrained weights ask, or else crops.",
        choices=("auto", "crop", "squash"),
    )
    text_columns: str = key(
        "", "A table's column of text, or for pairs of texts two columns parted by a comma."
    )
    label_column: str = key(
        "", "A table's column of labels, or for several targets their columns parted by commas."
    )
    feature_columns: str = key(
        "", "The only columns of a table that are features. They are never taken for ids."
    )
    ignore_columns: str = key("", "The columns of a table that are left out.")
    categorical_columns: str = key(
        "", "The columns of a table that are one-hot encoded, whatever they hold."
    )
    decimal: str = key(
        "auto",
        "The decimal mark of a table's numbers.",
        choices=("auto", "point", "comma"),
        operational=True,
    )
    standardize: bool = key(
        False, "Whether arrays of features are standardised, as a table's features always are."
    )
    max_length: int = key(128, "The number of tokens to which each text is cut or padded.")
    class_names: str = key(
        "",
        "A file with the class names for CLIP's prompts, or a pretrained model whose config.json "
        "lists them.",
        operational=True,
    )
    distinct_names: bool = key(
        True, "If two classes share a name, whether CLIP's prompts use synonyms to tell them apart."
    )
    extra_tests: str = key(
        "", "The further test sets that are scored, parted by commas.", operational=True
    )
    extra_path: str = key("", "The folder that holds the `data.extra_tests`.", operational=True)
    workers: int | None = key(
        None,
        "The number of processes that read data. By default there are none on a CPU, and beside "
        "an accelerator two fewer than the cores, up to 64.",
        operational=True,
    )


class Augment(Section):
    """What changes a training image."""

    pad: int = key(0, "Images are padded by this many pixels and cropped at random, on the device.")
    flip: bool = key(False, "Whether images are flipped left to right at random, on the device.")
    inception_crop: bool = key(False, "Whether training takes a random resized crop of each image.")
    min_area: float = key(
        0.05, "The least share of an image's area that the random resized crop keeps.", most=1
    )
    crop_sampler: str = key(
        "torchvision",
        "How the random resized crop is drawn.",
        choices=("uniform", "tensorflow", "torchvision"),
    )
    randaugment_ops: int = key(
        0, "The number of operations that RandAugment applies to each image."
    )
    randaugment_magnitude: float = key(10.0, "The strength of RandAugment's operations.", most=30)
