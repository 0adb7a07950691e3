"""Timing contenders against each other, peak memory, and the tables of both."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ed_jax.analysis import tables

Row = dict[str, Any]
_SHORTEST_SAMPLE = 0.05  # Seconds. Shorter work is repeated within a sample.


@dataclasses.dataclass(frozen=True)
class Contender:
    """Work that is ready to be timed, with what it took to compile."""

    run: Callable[[], Any]
    compile_seconds: float | None = None
    buffers_mib: float | None = None


@dataclasses.dataclass(frozen=True)
class Budget:
    """Each comparison goes on for at least this many rounds, and at least this long."""

    rounds: int = 5
    seconds: float = 4.0


def compile_timed(f: Any, *arguments: Any) -> tuple[Any, float, float | None]:
    """A jitted function's program, the seconds to trace and compile it, and its buffers in MiB."""
    start = time.perf_counter()
    program = f.lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    if memory is None:
        return program, seconds, None
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return program, seconds, (size - memory.alias_size_in_bytes) / 2**20


def jitted(f: Callable[..., Any], *arguments: Any) -> Contender:
    """A function, compiled for these arguments."""
    program, *cost = compile_timed(jax.jit(f), *arguments)
    return Contender(lambda: program(*arguments), *cost)


def race(contenders: Mapping[str, Contender], budget: Budget) -> dict[str, list[float]]:
    """The seconds that each contender takes in each round, after a warm-up.

    They take turns, in alternating order, so that a drift in the machine's speed hits all alike.
    """

    def sample(name: str, repeats: int) -> float:
        if name in short:  # Refills the caches that the contender before has emptied.
            jax.block_until_ready(contenders[name].run())
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(contenders[name].run())
        return (time.perf_counter() - start) / repeats

    short: list[str] = []
    short += [name for name in contenders if sample(name, 1) < 0.5]
    repeats = {name: max(int(_SHORTEST_SAMPLE / sample(name, 1)), 1) for name in short}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, rounds, end = list(contenders), 0, time.perf_counter() + budget.seconds
    while rounds < budget.rounds or time.perf_counter() < end:
        for name in order:
            times[name].append(sample(name, repeats.get(name, 1)))
        order, rounds = order[::-1], rounds + 1
    return times


def ratio(times: list[float], reference: list[float]) -> dict[str, float]:
    """The median and the quartiles of the ratio within each round."""
    quartiles = np.quantile(np.divide(times, reference), (0.25, 0.5, 0.75)).tolist()
    return dict(zip(("low", "median", "high"), quartiles, strict=True))


def rows(
    case: str, contenders: Mapping[str, Contender], times: Mapping[str, list[float]]
) -> list[Row]:
    """A row for each contender, with its time as a ratio to the first one's."""
    reference, unknown = next(iter(times.values())), Contender(lambda: None)
    return [
        {
            "case": case,
            "contender": name,
            "milliseconds": 1e3 * statistics.median(times[name]),
            "ratio": ratio(times[name], reference),
            "rounds": len(reference),
            "compile_seconds": contenders.get(name, unknown).compile_seconds,
            "buffers_mib": contenders.get(name, unknown).buffers_mib,
        }
        for name in times
    ]


Figures = dict[str, float]


def in_fresh_process(work: Callable[[], Figures]) -> Figures:
    """The figures of a picklable function, and `peak_mib`, its process's resident memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(functools.partial(with_peak, work)).result()


def with_peak(work: Callable[[], Figures]) -> Figures:
    """The work's figures, with this process's peak memory."""
    figures, status = work(), pathlib.Path("/proc/self/status")
    if status.exists():  # On Linux, `ru_maxrss` would start from the parent's peak.
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak_mib": peak / 2**20}


def hardware() -> dict[str, str | int]:
    """The processor, the devices and the versions that the figures are from."""
    details = pathlib.Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", details.read_text() if details.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": name[1] if name else platform.processor(),
        "cores": cores or 1,
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def markdown(rows: Sequence[Row]) -> str:
    """Timings as a table."""

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.1f}"

    cells = [["Case", "Contender", "ms", "Ratio [quartiles]", "Compile (s)", "Buffers (MiB)"]]
    for row in rows:
        ratio = "{median:.2f} [{low:.2f}, {high:.2f}]".format(**row["ratio"])
        costs = map(number, (row["compile_seconds"], row["buffers_mib"]))
        cells.append([row["case"], row["contender"], f"{row['milliseconds']:,.2f}", ratio, *costs])
    return tables.markdown(cells)
