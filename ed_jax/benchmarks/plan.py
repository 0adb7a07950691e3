"""What a config's step would need of some accelerators, as the compiler estimates it."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from ed_jax import models
from ed_jax.analysis import tables
from ed_jax.config.checks import check_config, check_divisible
from ed_jax.config.keys import Settings
from ed_jax.config.load import override, resolve
from ed_jax.config.ppo import PPOSettings
from ed_jax.core.errors import InputError, check_choice
from ed_jax.rl import envs, train, update
from ed_jax.rl.train import PPORun
from ed_jax.tasks.build import build_task
from ed_jax.tasks.problem import Problems
from ed_jax.tasks.task import Task
from ed_jax.training import sharding, step

# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
USABLE = 0.75


class GPU(NamedTuple):
    """Sizes are in bytes, and `shared_memory` is a core's."""

    name: str
    memory: int
    bandwidth: float
    generation: int = 8
    cores: int = 108
    fpus: int = 64
    gigahertz: float = 1.41
    shared_memory: int = 167_936
    l2_cache: int = 40 * 2**20


GPUS = {
    "h100": GPU(
        "NVIDIA H100 80GB", 85_049_802_752, 3.352e12, 9, 132, 128, 1.98, 233_472, 50 * 2**20
    ),
    "a100": GPU("NVIDIA A100 80GB", 79 * 2**30, 2.039e12),
    "a100-40": GPU("NVIDIA A100 40GB", 39 * 2**30, 1.555e12),
}
# Autotuning and Triton's kernels need the device itself.
COMPILER_OPTIONS: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def absent_devices(gpu: GPU, count: int) -> list[Any]:
    """Devices for a mesh, in machines of up to eight. Nothing can run on them."""
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise InputError(
            'Planning needs XLA\'s GPU compiler, on Linux. Run: pip install "ed-jax[plan]"'
        )
    description = f"""
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.generation} }}
          core_count: {gpu.cores} fpus_per_core: {gpu.fpus} clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {gpu.memory} memory_bandwidth: {gpu.bandwidth:.0f}
          l2_cache_size: {gpu.l2_cache} shared_memory_per_core: {gpu.shared_memory}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_memory - 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
    machines = math.ceil(count / 8)
    layout = f"1x{machines}x{min(count, 8)}"
    topology = topologies.get_topology_desc(
        "gpus", "cuda", target_config=description, topology=layout
    )
    return topology.devices[:count]


# The paper's pretrained models are our defaults, so their shapes need no download.
_ARCHITECTURES = {
    "openai/clip-vit-base-patch32": models.ClipClassifier(0),
    "openai/clip-vit-base-patch16": models.ClipClassifier(0, patch_size=16),
    "google-bert/bert-base-uncased": models.Bert(0),
}


class Step(NamedTuple):
    """`flops` are over all devices, and `attention` is the kind that was lowered."""

    lowered: jax.stages.Lowered
    flops: float
    attention: str = ""


def check(config: Settings | PPOSettings, devices: int) -> None:
    """Requires that the batch splits over the devices and the microbatches."""
    if isinstance(config, PPOSettings):
        train.checked(config, devices)
    else:
        check_divisible(config, devices)


def lower(config: Settings | PPOSettings, mesh: Mesh) -> Step:
    """For PPO, the step is the whole update on a rollout."""
    if isinstance(config, PPOSettings):
        return _ppo(train.checked(config, mesh.size), mesh)
    config, task, rows = _problem(config)
    check_divisible(config, mesh.size)
    plan, numbers = step.build_plan(config, task, mesh), step.build_hyperparameters(config)
    size = config.train.batch_size
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)
    state = step.with_optimizer.eval_shape(plan.optimizer, mesh, task.shapes(batch["inputs"]))
    state, *rest = _placed((state, numbers, jax.random.key(0)), sharding.replicated(mesh))
    lowered = step.train_step.lower(plan, state, _placed(batch, sharding.by_row(mesh)), *rest)
    attention = getattr(plan.task.model, "attention", "")
    return Step(lowered, step.step_flops(plan, **batch), attention)


def _problem(config: Settings) -> tuple[Settings, Task, dict[str, Any]]:
    """The resolved settings, their task, and one example. Data is read only if it has a path."""
    known: Any = _ARCHITECTURES.get(config.model.pretrained)
    if known and not config.data.path and config.task == "classification":
        check_config(config := override(config, {"train.steps": config.train.steps or 100_000}))
        classes, own = config.data.num_classes or 2, config.model
        fields = {"dropout": own.dropout, "remat": own.remat, "dtype": jnp.dtype(own.dtype)}
        task = build_task(config, classes, model=known.clone(num_classes=classes, **fields))
        text = np.zeros((3, config.data.max_length), np.int32)
        inputs = text if isinstance(known, models.Bert) else np.zeros((224, 224, 3), np.uint8)
        return config, task, {"inputs": inputs, "labels": np.int32(0)}
    if not config.data.path and config.data.name not in ("digits", "modular_division"):
        config = override(config, {"data.name": "synthetic", "data.extra_tests": ""})
    problems = Problems()
    config, problem = problems.build(*problems.resolve(config))
    labels = jnp.asarray(problem.dataset.splits["train"][0][1])
    return config, problem.task, {"inputs": problem.example[0], "labels": labels}


def _ppo(config: PPOSettings, mesh: Mesh) -> Step:
    env = config.env
    if config.model.name == "impala" and "-v" not in env.name:  # Procgen's games are all alike.
        game = envs.Game(env.name, env.num_levels, (64, 64, 3), "uint8", 15)
    else:
        game = envs.find_game(env.name, env.mode, env.num_levels)
    run, shape = PPORun(config, game, mesh), (config.ppo.rollout_length, env.num_envs)
    numbers, flags = (jax.ShapeDtypeStruct(shape, kind) for kind in (jnp.float32, jnp.bool_))
    rollout = update.Rollout(
        observations=jax.ShapeDtypeStruct(shape + game.observation_shape, game.observation_dtype),
        actions=jax.ShapeDtypeStruct(shape, jnp.int32),
        log_probabilities=numbers,
        values=np.zeros((shape[0] + 1, shape[1]), np.float32),
        rewards=numbers,
        terminated=flags,
        truncated=flags,
        valid=flags,
    )
    state, sums = jax.eval_shape(run.first_state), np.zeros(env.num_envs, np.float32)
    arguments = state, rollout, sums, run.numbers, jax.random.key(0)
    lowered = update.update.lower(run.plan, *_placed(arguments, sharding.replicated(mesh)))
    return Step(lowered, run.report.step_flops() * config.ppo.epochs * config.ppo.minibatches)


def _placed(tree: Any, where: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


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
        check_choice("--target", target, tuple(GPUS))
        check(config, count or 8)
        if getattr(config.model, "attention", "xla") == "cudnn":
            raise InputError("cuDNN compiles only on a real GPU; leave model.attention at auto.")
        if hasattr(config.model, "attention"):
            config = override(config, {"model.attention": "xla"})
        gpu, options = GPUS[target], COMPILER_OPTIONS
        devices, usable = absent_devices(gpu, count or 8), USABLE * gpu.memory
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
        step = lower(own, sharding.data_mesh(devices))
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
            check(dataclasses.replace(config, train=train), devices)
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
