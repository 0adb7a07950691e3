"""The benchmark's tables, and what it ran on."""

import os
import pathlib
import platform
import re
from collections.abc import Sequence

import jax

from ed_jax.benchmarks.timing import Row
from ed_jax.studies import tables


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
