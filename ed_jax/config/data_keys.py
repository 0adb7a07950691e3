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
        "The name of the data set: `digits`, `mnist1d`, `modular_division`, `synthetic`, or a "
        "name from TensorFlow Datasets (TFDS).",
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
        "The number of folds for cross-validation. One fold is the test set, and "
        "`data.test_fraction` is ignored. 0 is off.",
        most=100,
    )
    fold: int = key(0, "Which of the `data.folds` is the test set, counted from 0.")
    stratify: bool = key(
        True,
        "Whether held-out data is stratified: by class, or in regression by the size of the "
        "target.",
    )
    train_examples: int = key(
        0,
        "Training uses a fixed random subset of this size, or with 0 every example. For "
        "`mnist1d`, this many examples are generated, up to 200,000.",
    )
    test_examples: int = key(
        0,
        "Testing uses a fixed random subset of this size, or with 0 every example. For `mnist1d`,"
        " this many examples are generated, up to 200,000.",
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
        "auto",
        "The order of the axes, `NHWC` or `NCHW`, for arrays of images whose shape could be "
        "either.",
    )
    pixel_range: tuple[float, ...] = key(
        (),
        "The pixel values of black and of white, such as `-1,1`. It is not needed for the ranges "
        "0 to 1 and 0 to 255.",
    )
    shortcut: bool = key(
        False,
        "Whether a picture of a handwritten digit, which reveals the label, is placed above each "
        "image.",
    )
    image_size: int = key(
        0,
        "The side of the square input, in pixels. With 0, a pretrained model's own size is used. "
        "Without such a model, arrays keep their size.",
        most=13_000,
    )
    central_fraction: float | None = key(
        None,
        "The share of an image's side that the central crop keeps. The default is the pretrained "
        "model's own. Without a pretrained model, it is 1.",
        positive=True,
        most=1,
    )
    mean: tuple[float, ...] | None = key(
        None,
        "The mean that is subtracted from pixels in [0, 1]: one value, or one for each channel. "
        "The default is the pretrained model's own. Without a pretrained model, it is 0.5.",
    )
    std: tuple[float, ...] | None = key(
        None,
        "The standard deviation by which centred pixels are divided: one value, or one for each "
        "channel. The default is the pretrained model's own. Without a pretrained model, it is "
        "0.5.",
    )
    interpolation: str | None = key(
        None,
        "The filter with which images are resized. The default is the pretrained model's own. "
        "Without a pretrained model, it is `bilinear`.",
        choices=("bilinear", "bicubic", "nearest", "lanczos"),
    )
    resize: str = key(
        "auto",
        "How an image is made square. `auto` follows the pretrained model's preprocessing, and "
        "crops if there is no such model.",
        choices=("auto", "crop", "squash"),
    )
    text_columns: str = key(
        "", "A table's column of text, or for pairs of texts two columns separated by a comma."
    )
    label_column: str = key(
        "", "A table's column of labels, or for several targets their columns separated by commas."
    )
    feature_columns: str = key(
        "",
        "If this is set, only these columns of a table are used as features. They are kept even if "
        "they look like identifiers, which are otherwise dropped.",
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
        "Where CLIP's prompts get their class names from. Give a file of names, or a Hugging Face "
        "classifier whose config.json lists them.",
        operational=True,
    )
    distinct_names: bool = key(
        True,
        "Whether two classes with the same name get different CLIP prompts. ImageNet has two "
        "classes named `crane`, for example, and their prompts then use synonyms.",
    )
    extra_tests: str = key(
        "", "The further test sets that are scored, separated by commas.", operational=True
    )
    extra_path: str = key("", "The folder that holds the `data.extra_tests`.", operational=True)
    workers: int | None = key(
        None,
        "The number of processes that read data. On a CPU the default is 0. With a GPU or TPU it "
        "is the number of cores minus two, and at most 64.",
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
        "The algorithm that draws the random resized crop, named after the library that it "
        "follows. `uniform` is like torchvision's, but does not round the box to whole pixels.",
        choices=("uniform", "tensorflow", "torchvision"),
    )
    randaugment_ops: int = key(
        0, "The number of operations that RandAugment applies to each image."
    )
    randaugment_magnitude: float = key(10.0, "The strength of RandAugment's operations.", most=30)
