"""Downloads a TFDS data set and prepares it as ArrayRecord files, which allow random access.

    ed-jax prepare --name=cifar10
    ed-jax prepare --name=imagenet2012 --manual_dir=FOLDER_WITH_THE_TARS

This step alone needs TensorFlow: pip install "ed-jax[prepare]".
"""

import importlib.util
import os

import ed_jax

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("prepare", __doc__)
    parser.add_argument("--name", required=True, help="a TFDS name, such as cifar10")
    parser.add_argument("--data_dir", help="default: $TFDS_DATA_DIR, or ~/tensorflow_datasets")
    parser.add_argument("--manual_dir", help="the folder of archives that you downloaded yourself")
    flags = parser.parse_args(argv)
    if importlib.util.find_spec("tensorflow") is None:
        raise ed_jax.InputError(
            'Preparing data needs TensorFlow; run: pip install "ed-jax[prepare]"'
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

    from ed_jax.data.readers import tfds

    folder = tfds.prepare(flags.name, flags.data_dir, flags.manual_dir)
    print(f"Ready. Train on it with --config.data.path={folder}")


if __name__ == "__main__":
    command.run(main)
