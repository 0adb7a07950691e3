"""Timing contenders against each other, peak memory, and the tables of both."""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

import jax
import numpy as np

from ed_jax.analysis import tables

Figures = dict[str, float]
Returned = TypeVar("Returned")

_SHORTEST_SAMPLE_SECONDS = 0.05  # Shorter work is repeated within a sample.
_QUICK_SECONDS = 0.5  # Quicker work runs once before each sample, to refill the caches.


@dataclasses.dataclass(frozen=True)
class Contender:
    """Work that is ready to be timed, with what it took to compile."""

    run: Callable[[], Any]
    compile_seconds: float | None = None
    buffers_mib: float | None = None


@dataclasses.dataclass(frozen=True)
class RaceLength:
    """A race goes on for at least this many rounds, and for at least this many seconds."""

    rounds: int = 5
    seconds: float = 4.0


class Compilation(NamedTuple):
    """A compiled program, the time to trace and compile it, and the size of its buffers."""

    program: Any
    seconds: float
    buffers_mib: float | None


class Ratio(TypedDict):
    """The median and the quartiles of one contender's time over another's."""

    low: float
    median: float
    high: float


class TimingRow(TypedDict):
    """The figures of one contender in one case, as the JSON file stores them."""

    case: str
    contender: str
    milliseconds: float
    ratio: Ratio
    rounds: int
    compile_seconds: float | None
    buffers_mib: float | None
    ed: NotRequired[float]
    images_per_second: NotRequired[float]


def compile_timed(jitted_function: Any, *arguments: Any) -> Compilation:
    start = time.perf_counter()
    program = jitted_function.lower(*arguments).compile()
    seconds = time.perf_counter() - start
    memory = program.memory_analysis()
    if memory is None:
        return Compilation(program, seconds, None)
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Compilation(program, seconds, (size - memory.alias_size_in_bytes) / 2**20)


def jitted(function: Callable[..., Any], *arguments: Any) -> Contender:
    """Compiles a function for these arguments, and returns the call as a contender."""
    program, seconds, buffers_mib = compile_timed(jax.jit(function), *arguments)
    return Contender(lambda: program(*arguments), seconds, buffers_mib)


def race(contenders: Mapping[str, Contender], length: RaceLength) -> dict[str, list[float]]:
    """Returns the seconds that each contender takes in each round, after a warm-up.

    They take turns, in alternating order, so that a drift in the machine's speed hits all alike.
    """
    quick = [name for name in contenders if _mean_seconds(contenders[name]) < _QUICK_SECONDS]

    def sample(name: str, repeats: int) -> float:
        if name in quick:  # Refills the caches that the contender before has emptied.
            jax.block_until_ready(contenders[name].run())
        return _mean_seconds(contenders[name], repeats)

    repeats = dict.fromkeys(contenders, 1)
    for name in quick:
        repeats[name] = max(int(_SHORTEST_SAMPLE_SECONDS / sample(name, 1)), 1)

    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    rounds = 0
    earliest_end = time.perf_counter() + length.seconds
    while rounds < length.rounds or time.perf_counter() < earliest_end:
        for name in order:
            times[name].append(sample(name, repeats[name]))
        order.reverse()
        rounds += 1
    return times


def _mean_seconds(contender: Contender, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(contender.run())
    return (time.perf_counter() - start) / repeats


def _ratio_within_rounds(times: list[float], reference: list[float]) -> Ratio:
    low, median, high = np.quantile(np.divide(times, reference), (0.25, 0.5, 0.75)).tolist()
    return Ratio(low=low, median=median, high=high)


def rows(
    case: str, contenders: Mapping[str, Contender], times: Mapping[str, list[float]]
) -> list[TimingRow]:
    """Returns a row for each entry of `times`, with its time as a ratio to the first one's.

    An entry that `contenders` lacks has no compile time and no buffers.
    """
    reference = next(iter(times.values()))
    table = []
    for name, seconds in times.items():
        contender = contenders.get(name)
        row = TimingRow(
            case=case,
            contender=name,
            milliseconds=1e3 * statistics.median(seconds),
            ratio=_ratio_within_rounds(seconds, reference),
            rounds=len(reference),
            compile_seconds=contender.compile_seconds if contender else None,
            buffers_mib=contender.buffers_mib if contender else None,
        )
        table.append(row)
    return table


def in_fresh_process(function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Calls a function in a new interpreter. The function and its arguments must pickle."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_in_fresh_process(function: Callable[..., Figures], *arguments: Any) -> Figures:
    """Calls a function in a new interpreter, and adds that one's `peak_mib` to its figures."""
    return in_fresh_process(_with_peak, function, *arguments)


def _with_peak(function: Callable[..., Figures], *arguments: Any) -> Figures:
    figures = function(*arguments)
    return figures | {"peak_mib": peak_mib()}


def peak_mib() -> float:
    """Returns the most resident memory that this process has held."""
    status = pathlib.Path("/proc/self/status")
    if status.exists():  # On Linux, `ru_maxrss` would start from the parent's peak.
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
        return peak_kib / 2**10

    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def hardware() -> dict[str, str | int]:
    """Describes the processor, the devices and the versions that the figures are from."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": _processor_name(),
        "cores": cores or 1,
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def _processor_name() -> str:
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    details = cpuinfo.read_text() if cpuinfo.exists() else ""
    match = re.search(r"model name\s*: (.+)", details)
    return match[1] if match else platform.processor()


def format_ratio(ratio: Ratio) -> str:
    return f"{ratio['median']:.2f} [{ratio['low']:.2f}, {ratio['high']:.2f}]"


def markdown(rows: Sequence[TimingRow]) -> str:
    """Formats timings as a Markdown table."""

    def number_or_blank(value: float | None) -> str:
        return "" if value is None else f"{value:,.1f}"

    table = [["Case", "Contender", "ms", "Ratio [quartiles]", "Compile (s)", "Buffers (MiB)"]]
    for row in rows:
        cells = [
            row["case"],
            row["contender"],
            f"{row['milliseconds']:,.2f}",
            format_ratio(row["ratio"]),
            number_or_blank(row["compile_seconds"]),
            number_or_blank(row["buffers_mib"]),
        ]
        table.append(cells)
    return tables.markdown(table)
