"""What a config's step would need of some accelerators, as the compiler estimates it."""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ed_jax.benchmarks import _gpus, _lowering
from ed_jax.config._overrides import override, resolve
from ed_jax.core.errors import InputError, check_choice
from ed_jax.studies import tables
from ed_jax.training import sharding

Figures = dict[str, Any]
MAX_DEVICES, _MAX_MICROBATCHES = 4096, 4096
_COLLECTIVE = re.compile(
    r"= (.*?) (all-(?:reduce|gather|to-all)|reduce-scatter|ragged-all-to-all|"
    r"collective-(?:permute|broadcast))(?:-start)?\("
)
_TITLES = {
    "memory_gib": "Memory on each device (GiB)",
    "temporaries_gib": "Of that, temporaries (GiB)",
    "flops": "TFLOP a step, over all devices",
    "collective_count": "Collectives in the program",
    "collective_mib": "Their size (MiB)",
}


def plan(config: Any, target: str | None, count: int | None, say: Callable[[str], None]) -> Figures:
    """For `count` of a GPU that `target` names, or else for this machine's accelerators."""
    config = resolve(config)
    if count is not None and not 1 <= count <= MAX_DEVICES:
        raise InputError(f"--devices must be from 1 to {MAX_DEVICES}, not {count}.")
    if target:
        check_choice("--target", target, tuple(_gpus.GPUS))
        _lowering.check(config, count or 8)
        if getattr(config.model, "attention", "xla") == "cudnn":
            raise InputError("cuDNN compiles only on a real GPU; leave model.attention at auto.")
        if hasattr(config.model, "attention"):
            config = override(config, {"model.attention": "xla"})
        gpu, options = _gpus.GPUS[target], _gpus.COMPILER_OPTIONS
        devices, usable = _gpus.absent_devices(gpu, count or 8), _gpus.USABLE * gpu.memory
    else:
        if (count or 0) > jax.device_count():
            raise InputError(
                f"This machine has {jax.device_count()} device(s); for {count}, give --target."
            )
        devices, options = jax.devices()[:count], {}
        usable = (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)

    @functools.cache
    def estimate(parts: int, weight: float = config.ed.weight) -> Figures:
        own = override(config, {"train.microbatches": parts, "ed.weight": weight})
        step = _lowering.lower(own, sharding.data_mesh(devices))
        say(f"Compiling with train.microbatches={parts} and ed.weight={weight:g}")
        program = step.lowered.compile(options)
        return describe(program) | {"flops": step.flops, "attention": step.attention}

    parts, room = config.train.microbatches, usable / 2**30
    found = estimate(parts)
    without = estimate(parts, 0.0) if config.ed.weight else found
    return {
        "source": "the compiler's estimate; nothing was run",
        "config": config.name,
        "device": devices[0].device_kind,
        "devices": len(devices),
        "usable_gib": room,
        "microbatches": parts,
        **found,
        "fits": found["memory_gib"] <= room,
        "least_microbatches": _least(estimate, _splits(config, len(devices)), room),
        "without_ed": without,
        "ed_adds": {name: found[name] - without[name] for name in _TITLES},
    }


def _splits(config: Any, devices: int) -> Iterator[int]:
    for parts in range(1, _MAX_MICROBATCHES + 1):
        with contextlib.suppress(InputError):
            train = dataclasses.replace(config.train, microbatches=parts)
            _lowering.check(dataclasses.replace(config, train=train), devices)
            yield parts


def _least(estimate: Callable[[int], Figures], splits: Iterator[int], room: float) -> int | None:
    """It compiles no split that would not fit even if the temporaries divided perfectly."""
    whole = estimate(1)
    for parts in splits:
        best = whole["memory_gib"] - whole["temporaries_gib"] * (1 - 1 / parts)
        if best <= room and estimate(parts)["memory_gib"] <= room:
            return parts
    return None


def describe(program: jax.stages.Compiled) -> Figures:
    """A program's memory on one device, its collectives, and the libraries that it calls."""
    memory: Any = program.memory_analysis()
    text = program.as_text() or ""
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    collectives: list[Figures] = []
    for result, kind in _COLLECTIVE.findall(text):
        arrays = list(re.finditer(r"(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]", result))
        bits = sum(int(x[1] or 8) * math.prod(map(int, re.findall(r"\d+", x[2]))) for x in arrays)
        collectives.append({"kind": kind, "shapes": [x[0] for x in arrays], "mib": bits / 2**23})
    return {
        "memory_gib": (kept + memory.temp_size_in_bytes) / 2**30,
        "temporaries_gib": memory.temp_size_in_bytes / 2**30,
        "collective_count": len(collectives),
        "collective_mib": sum(each["mib"] for each in collectives),
        "collectives": collectives,
        "library_calls": collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text)),
    }


def summary(found: Figures) -> str:
    """The figures as a table and a verdict."""
    rows = [["The compiler's estimate", "This config", "Without ED", "ED adds"]]
    for name, title in _TITLES.items():
        values = (each[name] for each in (found, found["without_ed"], found["ed_adds"]))
        unit, digits = 1e12 if name == "flops" else 1, 0 if name.endswith("count") else 2
        rows.append([title, *(f"{value / unit:,.{digits}f}" for value in values)])
    kinds = collections.Counter(each["kind"] for each in found["collectives"])
    least, fit = found["least_microbatches"], "fits" if found["fits"] else "does not fit"
    lines = [
        f"{found['config']} on {found['devices']} × {found['device']}. Nothing was run.\n",
        tables.markdown(rows),
        f"Collectives: {', '.join(f'{n} {kind}' for kind, n in kinds.items()) or 'none'}.",
        f"The step {fit} in the {found['usable_gib']:.1f} GiB that JAX takes of a device.",
        f"The least train.microbatches that fits is {least}."
        if least
        else "No train.microbatches fits; use more devices, model.remat or a smaller model.",
    ]
    if found["attention"] == "xla":
        lines.append("Attention is XLA's here. In bfloat16, a GPU's fused kernel should need less.")
    return "\n".join(lines)
