"""What a config's step would need of some accelerators, as the compiler estimates it."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ed_jax.analysis import tables
from ed_jax.config.load import override, resolve
from ed_jax.core.errors import InputError, check_choice
from ed_jax.training import sharding

from . import gpus, lowering

Figures = dict[str, Any]  # As `ed-jax plan --out` stores them.

# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
USABLE_SHARE = 0.75
MAX_DEVICES = 4096
_MAX_MICROBATCHES = 4096

# In a compiled program's text, this matches a collective's result and its kind.
_COLLECTIVE = re.compile(
    r"= (.*?) (all-(?:reduce|gather|to-all)|reduce-scatter|ragged-all-to-all|"
    r"collective-(?:permute|broadcast))(?:-start)?\("
)
# This matches an array's type there, such as `f32[64,10]`. A boolean, `pred`, names no bits.
_ARRAY_TYPE = re.compile(r"(?:pred|[a-z]+(?P<bits>\d+))\w*\[(?P<shape>[\d,]*)\]")
_TITLES = {
    "memory_gib": "Memory on each device (GiB)",
    "temporaries_gib": "Of that, temporaries (GiB)",
    "flops": "TFLOP a step, over all devices",
    "collective_count": "Collectives in the program",
    "collective_mib": "Their size (MiB)",
}


class _Hardware(NamedTuple):
    devices: list[Any]
    usable_gib: float  # On each device.
    compiler_options: dict[str, Any]


def plan(config: Any, target: str | None, count: int | None, say: Callable[[str], None]) -> Figures:
    """Compiles a config's step with and without ED, and returns what it would need.

    Args:
      config: the run's config.
      target: a key of `gpus.GPUS`, or None for this machine's accelerators.
      count: the number of devices. None means eight of a target, or all of this machine's.
      say: receives a line of progress before each compilation.
    """
    config = resolve(config)
    if count is not None and not 1 <= count <= MAX_DEVICES:
        raise InputError(f"--devices must be from 1 to {MAX_DEVICES}, not {count}.")
    if target:
        count = count or 8
        check_choice("--target", target, tuple(gpus.GPUS))
        lowering.check_batch_splits(config, count)
        config = _with_xla_attention(config)
        hardware = _absent_hardware(gpus.GPUS[target], count)
    else:
        hardware = _local_hardware(count)

    @functools.cache
    def estimate(microbatches: int, weight: float = config.ed.weight) -> Figures:
        variant = override(config, {"train.microbatches": microbatches, "ed.weight": weight})
        step = lowering.lower(variant, sharding.data_mesh(hardware.devices))
        say(f"Compiling with train.microbatches={microbatches} and ed.weight={weight:g}")
        program = step.lowered.compile(hardware.compiler_options)
        return describe(program) | {"flops": step.flops, "attention": step.attention}

    microbatches = config.train.microbatches
    as_configured = estimate(microbatches)
    without_ed = estimate(microbatches, 0.0) if config.ed.weight else as_configured
    candidates = _possible_microbatches(config, len(hardware.devices))
    return {
        "source": "the compiler's estimate; nothing was run",
        "config": config.name,
        "device": hardware.devices[0].device_kind,
        "devices": len(hardware.devices),
        "usable_gib": hardware.usable_gib,
        "microbatches": microbatches,
        **as_configured,
        "fits": as_configured["memory_gib"] <= hardware.usable_gib,
        "least_microbatches": _least_microbatches(estimate, candidates, hardware.usable_gib),
        "without_ed": without_ed,
        "ed_adds": {name: as_configured[name] - without_ed[name] for name in _TITLES},
    }


def _with_xla_attention(config: Any) -> Any:
    """Chooses the only attention that compiles for an absent GPU."""
    if not hasattr(config.model, "attention"):
        return config
    if config.model.attention == "cudnn":
        raise InputError("cuDNN compiles only on a real GPU; leave model.attention at auto.")
    return override(config, {"model.attention": "xla"})


def _absent_hardware(gpu: gpus.GPU, count: int) -> _Hardware:
    usable_gib = USABLE_SHARE * gpu.memory / 2**30
    return _Hardware(gpus.absent_devices(gpu, count), usable_gib, gpus.COMPILER_OPTIONS)


def _local_hardware(count: int | None) -> _Hardware:
    if count is not None and count > jax.device_count():
        raise InputError(
            f"This machine has {jax.device_count()} device(s); for {count}, give --target."
        )
    devices = jax.devices()[:count]
    memory_stats = devices[0].memory_stats() or {}
    usable_gib = memory_stats.get("bytes_limit", math.inf) / 2**30
    return _Hardware(devices, usable_gib, compiler_options={})


def _possible_microbatches(config: Any, num_devices: int) -> Iterator[int]:
    """Yields, in rising order, each `train.microbatches` into which the batch splits."""
    for microbatches in range(1, _MAX_MICROBATCHES + 1):
        try:
            train = dataclasses.replace(config.train, microbatches=microbatches)
            lowering.check_batch_splits(dataclasses.replace(config, train=train), num_devices)
        except InputError:
            continue
        yield microbatches


def _least_microbatches(
    estimate: Callable[[int], Figures], candidates: Iterator[int], usable_gib: float
) -> int | None:
    """Returns the first of the candidates with which the step fits, or None."""
    unsplit = estimate(1)
    for microbatches in candidates:
        # Compiling is slow, so skip what would not fit even if the temporaries divided perfectly.
        most_saved = unsplit["temporaries_gib"] * (1 - 1 / microbatches)
        may_fit = unsplit["memory_gib"] - most_saved <= usable_gib
        if may_fit and estimate(microbatches)["memory_gib"] <= usable_gib:
            return microbatches
    return None


def describe(program: jax.stages.Compiled) -> Figures:
    """Returns a program's memory on one device, its collectives, and the libraries it calls."""
    memory = program.memory_analysis()
    assert memory is not None
    arguments_and_outputs = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    text = program.as_text() or ""
    collectives = [_describe_collective(kind, result) for result, kind in _COLLECTIVE.findall(text)]
    return {
        "memory_gib": (arguments_and_outputs + memory.temp_size_in_bytes) / 2**30,
        "temporaries_gib": memory.temp_size_in_bytes / 2**30,
        "collective_count": len(collectives),
        "collective_mib": sum(collective["mib"] for collective in collectives),
        "collectives": collectives,
        "library_calls": collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text)),
    }


def _describe_collective(kind: str, result_type: str) -> Figures:
    shapes = []
    total_bits = 0
    for array in _ARRAY_TYPE.finditer(result_type):
        shapes.append(array[0])
        num_elements = math.prod(int(length) for length in re.findall(r"\d+", array["shape"]))
        total_bits += int(array["bits"] or 8) * num_elements
    return {"kind": kind, "shapes": shapes, "mib": total_bits / 8 / 2**20}


def summary(figures: Figures) -> str:
    """Formats the figures of `plan` as a table and a verdict."""
    kinds = collections.Counter(collective["kind"] for collective in figures["collectives"])
    counted_kinds = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    verdict = "fits" if figures["fits"] else "does not fit"
    lines = [
        f"{figures['config']} on {figures['devices']} × {figures['device']}. Nothing was run.\n",
        tables.markdown(_table(figures)),
        f"Collectives: {counted_kinds or 'none'}.",
        f"The step {verdict} in the {figures['usable_gib']:.1f} GiB that JAX takes of a device.",
    ]
    if figures["least_microbatches"]:
        lines.append(f"The least train.microbatches that fits is {figures['least_microbatches']}.")
    else:
        lines.append(
            "No train.microbatches fits; use more devices, model.remat or a smaller model."
        )
    if figures["attention"] == "xla":
        lines.append("Attention is XLA's here. In bfloat16, a GPU's fused kernel should need less.")
    return "\n".join(lines)


def _table(figures: Figures) -> list[list[str]]:
    rows = [["The compiler's estimate", "This config", "Without ED", "ED adds"]]
    columns = (figures, figures["without_ed"], figures["ed_adds"])
    for name, title in _TITLES.items():
        unit = 1e12 if name == "flops" else 1
        digits = 0 if name == "collective_count" else 2
        rows.append([title, *(f"{column[name] / unit:,.{digits}f}" for column in columns)])
    return rows
