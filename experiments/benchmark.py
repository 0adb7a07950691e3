"""Measures speed and memory on the devices at hand, and writes a table and JSON.

    ed-jax benchmark
    ed-jax benchmark --only head steps

It needs no data. See docs/performance.md.
"""

import functools
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ed_jax import InputError
from ed_jax.benchmarks.sizes import BATCHES
from ed_jax.core.errors import check_integer

from . import command

PARTS = ("memory", "head", "steps", "estimate", "trainer", "study", "tables", "pipeline")
CONFIGS = tuple(BATCHES)


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("benchmark", __doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    purpose = "for steps; default: cifar10_vit_small, and on accelerators the larger ones too"
    parser.add_argument("--configs", nargs="+", choices=CONFIGS, help=purpose)
    parser.add_argument("--rounds", type=int, default=5, help="at least; default: %(default)s")
    parser.add_argument("--images", type=int, default=1000, help="for memory; default: %(default)s")
    parser.add_argument("--paths", type=int, default=40, help="for memory; default: %(default)s")
    parser.add_argument("--rows", type=int, default=10**5, help="for tables; default: %(default)s")
    parser.add_argument("--out", default="runs/benchmark.json", help="default: %(default)s")
    flags = parser.parse_args(argv)
    check_integer("--rounds", flags.rounds, 1)
    check_integer("--images", flags.images, 2)
    check_integer("--paths", flags.paths, 1)
    check_integer("--rows", flags.rows, 100)
    command.set_up_process(study=list(flags.only) == ["study"])

    import jax

    from ed_jax import storage
    from ed_jax.benchmarks import estimate, head, steps, study, timing, trainer

    out = storage.as_path(flags.out)
    storage.check_own(out)
    jax.config.update("jax_enable_compilation_cache", False)  # It would hide the compile times.
    results: dict[str, Any] = {}
    # First, while this process holds no accelerator that the fresh ones need.
    if "memory" in flags.only:
        results["memory"] = _memory(flags.images, flags.paths)
    if "tables" in flags.only:
        results["tables"] = _tables(flags.rows)
    if "pipeline" in flags.only:
        results["pipeline"] = _pipeline(flags.rounds)
    results["hardware"] = timing.hardware()
    print(", ".join(f"{key}: {value}" for key, value in results["hardware"].items()), flush=True)

    def save() -> None:
        try:
            storage.write_own(out.parent, {out.name: results})
        except OSError as error:
            raise InputError(f"Cannot write {out} ({error}); choose another --out.") from None

    save()
    if "head" in flags.only:
        print("\nbuffers of a language model's loss and gradient: 32 × 128 tokens, 32,000 classes")
        results["language_model_mib"] = head.language_model_buffers()
        for loss, size in results["language_model_mib"].items():
            print(f"{loss:>20}: {size:,.0f} MiB", flush=True)
    usual = CONFIGS[1:2] if jax.default_backend() == "cpu" else CONFIGS[1:]
    parts: dict[str, Callable[[timing.Budget], Iterator[timing.Row]]] = {
        "head": head.compare,
        "steps": functools.partial(steps.compare, names=flags.configs or usual),
        "estimate": estimate.compare,
        "trainer": trainer.compare,
        "study": study.compare,
    }
    for name, compare in parts.items():
        if name in flags.only:
            print(f"\n{name}", flush=True)
            results[name] = []
            for row in compare(timing.Budget(flags.rounds)):
                if row["case"] not in (done["case"] for done in results[name]):
                    print(f"  Timed {row['case']}", file=sys.stderr, flush=True)
                results[name].append(row)
                save()
            print(timing.markdown(results[name]), end="", flush=True)
    print(f"\nWrote {out}")


def _memory(images: int, paths: int) -> list[dict[str, Any]]:
    """The input pipeline and `estimate_ed`, at a size and at ten times that, in fresh processes."""
    from ed_jax import training
    from ed_jax.benchmarks import estimate, pipeline
    from ed_jax.benchmarks.timing import in_fresh_process
    from ed_jax.config.load import resolve
    from ed_jax.tasks.problem import build_pipeline

    rows = []
    recipe = build_pipeline(resolve(training.load_config("imagenet_vits")))
    print("One epoch through the pipeline of imagenet_vits, read by one thread")
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as folder:
            photos = pipeline.write_photos(pathlib.Path(folder), count)
            row = in_fresh_process(functools.partial(pipeline.stream_epoch, photos, recipe))
        rows.append(row)
        print(
            f"{row['images']:>9,} images: {row['images_per_second']:.0f} images/s, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )
    if sys.platform == "linux":
        print("A data worker that reads an array in memory")
        for mib in (1, 1024):
            row = pipeline.worker_memory(mib)
            rows.append(row)
            print(f"{mib:>9,} MiB: private memory {row['worker_mib']:.0f} MiB", flush=True)
    print("estimate_ed of a small ViT, with 200 nodes and degree 40")
    for count in (paths, 10 * paths):
        row = in_fresh_process(functools.partial(estimate.estimate_memory, count))
        rows.append(row)
        print(
            f"{row['paths']:>9,} paths: device buffers {row['buffers_mib']:.2f} MiB, "
            f"process peak {row['peak_mib']:.0f} MiB",
            flush=True,
        )
    return rows


def _pipeline(rounds: int) -> list[dict[str, Any]]:
    """The images a second of one core, beside those peers that are installed."""
    from ed_jax import training
    from ed_jax.benchmarks import pipeline
    from ed_jax.benchmarks.timing import in_fresh_process
    from ed_jax.config.load import resolve
    from ed_jax.tasks.problem import build_pipeline

    recipe = build_pipeline(resolve(training.load_config("imagenet_vits")))
    print("The pipeline of imagenet_vits on one core, and each one's time over ours [quartiles]")
    with tempfile.TemporaryDirectory() as folder:
        photos = pipeline.write_photos(pathlib.Path(folder), pipeline.IMAGES)
        rows: Any = in_fresh_process(functools.partial(pipeline.compare, photos, recipe, rounds))
    for row in rows["rows"]:
        line = "{case:>15}, {contender:<20} {images_per_second:5.0f} images/s".format(**row)
        print(line, "{median:.2f} [{low:.2f}, {high:.2f}]".format(**row["ratio"]), flush=True)
    for name in pipeline.PEERS.keys() - {row["contender"] for row in rows["rows"]}:
        print(f"{name} is left out; pip install {pipeline.PEERS[name]} adds it.")
    return list(rows["rows"])


def _tables(count: int) -> list[dict[str, Any]]:
    """Loading a large table in each format, in fresh processes."""
    from ed_jax.benchmarks import tables
    from ed_jax.benchmarks.timing import in_fresh_process

    rows: list[dict[str, Any]] = []
    print(f"Loading {count:,} rows of {tables.COLUMNS} columns; texts.tsv has a text and a label")
    for name in tables.FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = tables.write(pathlib.Path(folder, name), count)
            row = in_fresh_process(functools.partial(tables.load, path))
        rows.append({"file": name, **row})
        added = row["peak_mib"] - row["before_mib"]
        print(
            f"{name:>14}: {row['seconds']:.1f} s, and {added:,.0f} MiB more "
            f"at the peak, for a file of {row['file_mib']:,.0f} MiB",
            flush=True,
        )
    with tempfile.TemporaryDirectory() as folder:
        path, run = pathlib.Path(folder, "table.csv"), pathlib.Path(folder, "run")
        in_fresh_process(functools.partial(tables.train, tables.write(path, 1000), run))
        for size in (count // 10, count):
            row = in_fresh_process(functools.partial(tables.predict, tables.write(path, size), run))
            rows.append(row)
            seconds, peak = row["seconds"], row["peak_mib"]
            print(
                f"{size:>9,} predictions: {seconds:.1f} s, process peak {peak:.0f} MiB", flush=True
            )
    return rows


if __name__ == "__main__":
    command.run(main)
