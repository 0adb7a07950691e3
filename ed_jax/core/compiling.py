"""Has XLA optimise less where a program takes longer to compile than to run. Only CPUs gain."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax


class Effort(enum.IntEnum):
    """How hard the compiler works on a program. The value is LLVM's level of optimisation."""

    NONE = 0  # It compiles about five times faster, and runs about four times slower.
    SOME = 1  # It compiles about twice as fast, and runs up to 15% slower.
    FULL = 2


def jit_with(effort: Effort, f: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Any:
    """Returns `jax.jit(f)`. Inside another `jax.jit`, that one's effort counts instead."""
    is_inside_jit = isinstance(jax.device_put(0), jax.core.Tracer)
    if is_inside_jit or jax.default_backend() != "cpu":
        effort = Effort.FULL
    return _jitted(effort, f, static_argnums)


@functools.cache
def _jitted(effort: Effort, f: Callable[..., Any], static_argnums: tuple[int, ...]) -> Any:
    options: dict[str, Any] = {}
    if effort < Effort.FULL:
        options["xla_backend_optimization_level"] = int(effort)
        options["xla_llvm_disable_expensive_passes"] = True
        if jax.__version_info__[:2] == (0, 10):  # Later releases do not have these options.
            options["xla_cpu_use_fusion_emitters"] = False
            options["xla_cpu_parallel_codegen_split_count"] = 1
    return jax.jit(f, static_argnums=static_argnums, compiler_options=options or None)
