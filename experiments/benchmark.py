"""Measures speed and memory on the devices at hand, and writes a table and JSON.

    ed-jax benchmark
    ed-jax benchmark --only head steps

It needs no data. See docs/performance.md.
"""

import argparse
import functools
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ed_jax

from . import command
from .benchmarks.sizes import BATCH_SIZES

if TYPE_CHECKING:
    from ed_jax.data.images import ImagePipeline

    from .benchmarks.timing import Figures, TimingRow

PARTS = (
    "first", "memory", "head", "steps", "fine_tuning", "pytorch", "estimate", "passes", "trainer",
    "study", "tables", "pipeline",
)  # fmt: skip
CPU_CONFIGS = ("cifar10_vit_small",)
ACCELERATOR_CONFIGS = ("cifar10_vit_small", "cifar10_vit_tiny", "imagenet_vits")


def _parse_flags(argv: command.Argv) -> argparse.Namespace:
    parser = command.Parser("benchmark", __doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)"
    )
    parser.add_argument(
        "--configs",
        nargs="+",
        choices=tuple(BATCH_SIZES),
        help="the configs that `steps` times "
        "(default: cifar10_vit_small, and on accelerators the larger ones too)",
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="the fewest rounds of timing (default: %(default)s)"
    )
    parser.add_argument(
        "--images",
        type=int,
        default=1000,
        help="the images that `memory` streams (default: %(default)s)",
    )
    parser.add_argument(
        "--paths",
        type=int,
        default=40,
        help="the paths that `memory` measures (default: %(default)s)",
    )
    parser.add_argument(
        "--rows",
        type=int,
        default=10**5,
        help="the rows that `tables` loads (default: %(default)s)",
    )
    parser.add_argument("--download", action="store_true", help="give `passes` pretrained models")
    parser.add_argument("--photos", help="a folder of photos for those models, beside two samples")
    parser.add_argument("--out", default="runs/benchmark.json", help="default: %(default)s")
    flags = parser.parse_args(argv)

    from ed_jax.core.errors import check_integer

    check_integer("--rounds", flags.rounds, 1)
    check_integer("--images", flags.images, 2)
    check_integer("--paths", flags.paths, 1)
    check_integer("--rows", flags.rows, 100)
    if flags.photos and not (flags.download and pathlib.Path(flags.photos).is_dir()):
        raise ed_jax.InputError("--photos takes a folder of images, and needs --download too.")
    return flags


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    flags = _parse_flags(argv)
    command.set_up_process(study=list(flags.only) == ["study"])

    import jax

    from ed_jax import storage

    from .benchmarks import timing

    out = storage.as_path(flags.out)
    storage.check_own(out)
    jax.config.update("jax_enable_compilation_cache", False)  # It would hide the compile times.

    # These parts come first, while this process holds no accelerator that fresh processes need.
    results: dict[str, Any] = {}
    if "first" in flags.only:
        results["first"] = list(_first_results(flags.rounds))
    if "memory" in flags.only:
        results["memory"] = [
            *_streaming_memory(flags.images),
            *_worker_memory(),
            *_estimate_memory(flags.paths),
        ]
    if "tables" in flags.only:
        results["tables"] = [*_table_loading(flags.rows), *_table_predictions(flags.rows)]
    if "pipeline" in flags.only:
        results["pipeline"] = _pipeline_speed(flags.rounds)

    results["hardware"] = timing.hardware()
    print(", ".join(f"{key}: {value}" for key, value in results["hardware"].items()), flush=True)
    _save(results, out)

    if "passes" in flags.only:
        results["passes"] = list(_passes(flags.download, flags.photos))
        _save(results, out)
    if "head" in flags.only:
        results["language_model_mib"] = _language_model_buffers()
    for part, compare in _timed_parts(flags).items():
        print(f"\n{part}", flush=True)
        rows: list[TimingRow] = []
        results[part] = rows
        for row in compare():
            if all(row["case"] != earlier["case"] for earlier in rows):
                print(f"  Timed {row['case']}", file=sys.stderr, flush=True)
            rows.append(row)
            _save(results, out)
        print(timing.markdown(rows), end="", flush=True)
    print(f"\nWrote {out}")


def _save(results: dict[str, Any], out: Any) -> None:
    from ed_jax import storage

    try:
        storage.write_own(out.parent, {out.name: results})
    except OSError as error:
        raise ed_jax.InputError(f"Cannot write {out} ({error}); choose another --out.") from None


def _timed_parts(flags: argparse.Namespace) -> dict[str, Callable[[], Iterator["TimingRow"]]]:
    """Returns a function for each chosen part that is timed in this process."""
    import jax

    from .benchmarks import estimate, head, pytorch, steps, study, timing, trainer

    length = timing.RaceLength(flags.rounds)
    default_configs = CPU_CONFIGS if jax.default_backend() == "cpu" else ACCELERATOR_CONFIGS
    parts = {
        "head": functools.partial(head.compare, length),
        "steps": functools.partial(steps.compare, length, flags.configs or default_configs),
        "fine_tuning": functools.partial(steps.compare_fine_tuning, length),
        "pytorch": functools.partial(pytorch.compare, length),
        "estimate": functools.partial(estimate.compare, length),
        "trainer": functools.partial(trainer.compare, length),
        "study": functools.partial(study.compare, length),
    }
    return {name: compare for name, compare in parts.items() if name in flags.only}


def _first_results(rounds: int) -> Iterator[dict[str, Any]]:
    from .benchmarks import first_result

    print("Processor time until a first result, for an MLP of width 64")
    for row in first_result.compare(rounds):
        print(f"{row['result']:>38}: {row['seconds']:5.2f} s, {row['units']:.2f} units", flush=True)
        yield row


def _passes(download: bool, photos: str | None) -> Iterator[dict[str, Any]]:
    from .benchmarks import passes

    print('\nMeasuring with kernel="auto", against kernel="plain"')
    for row in passes.compare(download, photos):
        print(
            f"{row['model']:>32}: {row['fewer_passes']:.2f} times fewer passes, mean "
            f"{row['change_of_mean']:+.2%}, one path ±{row['error_of_one_path']:.1%}, "
            f"{row['share_of_time']:.2f} of the time",
            flush=True,
        )
        yield row


def _language_model_buffers() -> dict[str, float]:
    from .benchmarks import head

    print("\nbuffers of a language model's loss and gradient: 32 × 128 tokens, 32,000 classes")
    buffers = head.language_model_buffers()
    for loss, mib in buffers.items():
        print(f"{loss:>20}: {mib:,.0f} MiB", flush=True)
    return buffers


def _imagenet_pipeline() -> "ImagePipeline":
    from ed_jax import training
    from ed_jax.config.load import resolve
    from ed_jax.tasks.problem import build_pipeline

    return build_pipeline(resolve(training.load_config("imagenet_vits")))


def _streaming_memory(num_images: int) -> Iterator["Figures"]:
    """Streams this many images, and then ten times as many, each in a fresh process."""
    from .benchmarks import pipeline, timing

    recipe = _imagenet_pipeline()
    print("One epoch through the pipeline of imagenet_vits, read by one thread")
    for count in (num_images, 10 * num_images):
        with tempfile.TemporaryDirectory() as folder:
            photos = pipeline.write_photos(pathlib.Path(folder), count)
            row = timing.peak_in_fresh_process(pipeline.stream_epoch, photos, recipe)
        print(
            f"{row['images']:>9,} images: {row['images_per_second']:.0f} images/s, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )
        yield row


def _worker_memory() -> Iterator["Figures"]:
    """Measures a data worker's private memory with a small array and a large one, on Linux."""
    from .benchmarks import pipeline

    if sys.platform != "linux":
        return
    print("A data worker that reads an array in memory")
    for mib in (1, 1024):
        row = pipeline.worker_memory(mib)
        print(f"{mib:>9,} MiB: private memory {row['worker_mib']:.0f} MiB", flush=True)
        yield row


def _estimate_memory(num_paths: int) -> Iterator["Figures"]:
    """Estimates ED on this many paths, and then on ten times as many, each in a fresh process."""
    from .benchmarks import estimate, timing

    print("estimate_ed of a small ViT, with 200 nodes and degree 40")
    for count in (num_paths, 10 * num_paths):
        row = timing.peak_in_fresh_process(estimate.estimate_memory, count)
        print(
            f"{row['paths']:>9,} paths: device buffers {row['buffers_mib']:.2f} MiB, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )
        yield row


def _pipeline_speed(rounds: int) -> list["TimingRow"]:
    """Times the image pipeline on one core, beside those of its peers that are installed."""
    from .benchmarks import pipeline, timing

    recipe = _imagenet_pipeline()
    print("The pipeline of imagenet_vits on one core, and each one's time over ours [quartiles]")
    with tempfile.TemporaryDirectory() as folder:
        photos = pipeline.write_photos(pathlib.Path(folder), pipeline.NUM_IMAGES)
        rows = timing.in_fresh_process(pipeline.compare, photos, recipe, rounds)
    for row in rows:
        print(
            f"{row['case']:>15}, {row['contender']:<20} {row['images_per_second']:5.0f} images/s "
            f"{timing.format_ratio(row['ratio'])}",
            flush=True,
        )
    timed = {row["contender"] for row in rows}
    for peer, package in pipeline.PEER_PACKAGES.items():
        if peer not in timed:
            print(f"{peer} is left out; pip install {package} adds it.")
    return rows


def _table_loading(num_rows: int) -> Iterator[dict[str, Any]]:
    """Loads a large table in each format, each in a fresh process."""
    from .benchmarks import tables, timing

    print(
        f"Loading {num_rows:,} rows of {tables.COLUMNS} columns; texts.tsv has a text and a label"
    )
    for name in tables.FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = tables.write(pathlib.Path(folder, name), num_rows)
            row = timing.peak_in_fresh_process(tables.load, path)
        added_mib = row["peak_mib"] - row["before_mib"]
        print(
            f"{name:>14}: {row['seconds']:.1f} s, and {added_mib:,.0f} MiB more "
            f"at the peak, for a file of {row['file_mib']:,.0f} MiB",
            flush=True,
        )
        yield {"file": name, **row}


def _table_predictions(num_rows: int) -> Iterator["Figures"]:
    """Predicts for a tenth of this many rows, and then for all, each in a fresh process."""
    from .benchmarks import tables, timing

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "table.csv")
        workdir = pathlib.Path(folder, "run")
        tables.write(path, 1000)
        timing.in_fresh_process(tables.train, path, workdir)
        for count in (num_rows // 10, num_rows):
            tables.write(path, count)
            row = timing.peak_in_fresh_process(tables.predict, path, workdir)
            print(
                f"{count:>9,} predictions: {row['seconds']:.1f} s, "
                f"process peak {row['peak_mib']:.0f} MiB",
                flush=True,
            )
            yield row


if __name__ == "__main__":
    command.run(main)
