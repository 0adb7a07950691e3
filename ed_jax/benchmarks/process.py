"""Peak memory, which only a fresh process can tell."""

import concurrent.futures
import functools
import multiprocessing
import pathlib
import re
from collections.abc import Callable

Figures = dict[str, float]


def in_fresh_process(work: Callable[[], Figures]) -> Figures:
    """The figures of a picklable function, and `peak_mib`, its process's resident memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(functools.partial(_with_peak, work)).result()


def _with_peak(work: Callable[[], Figures]) -> Figures:
    figures, status = work(), pathlib.Path("/proc/self/status")
    if status.exists():  # On Linux, `ru_maxrss` would start from the parent's peak.
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak_mib": peak / 2**20}
