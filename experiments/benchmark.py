"""Measures the input pipeline's speed and memory, and the memory of `estimate_ed`.

    python -m experiments.benchmark

Each is run at one size and at ten times that, in a process of its own. It needs no data.
"""

import functools
import pathlib
import tempfile

from ed_jax.core.errors import check_integer

from . import command


def main(argv: command.Argv = None) -> None:
    parser = command.Parser("benchmark", __doc__)
    parser.add_argument("--images", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--paths", type=int, default=40, help="default: %(default)s")
    flags = parser.parse_args(argv)
    check_integer("--images", flags.images, 2)
    check_integer("--paths", flags.paths, 1)

    from ed_jax import training
    from ed_jax.benchmarks import estimate, pipeline
    from ed_jax.benchmarks.process import in_fresh_process
    from ed_jax.training.experiment import build_pipeline

    recipe = build_pipeline(training.load_config("imagenet_vits"))
    print("One epoch through the pipeline of imagenet_vits, read by one thread")
    for count in (flags.images, 10 * flags.images):
        with tempfile.TemporaryDirectory() as folder:
            photos = pipeline.write_photos(pathlib.Path(folder), count)
            row = in_fresh_process(functools.partial(pipeline.stream_epoch, photos, recipe))
        print(
            f"{row['images']:>9,} images: {row['images_per_second']:.0f} images/s, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )
    print("estimate_ed of a small ViT, with 200 nodes and degree 40")
    for count in (flags.paths, 10 * flags.paths):
        row = in_fresh_process(functools.partial(estimate.estimate_memory, count))
        print(
            f"{row['paths']:>9,} paths: device buffers {row['buffers_mib']:.2f} MiB, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    command.run(main)
