"""Attention, through XLA's ordinary operations or cuDNN's fused kernel."""

from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError


def fuses(attention: str, x: jax.Array) -> bool:
    """Tells whether attention on `x` runs in cuDNN's fused kernel.

    cuDNN has no float32 kernel, so a model that is being measured falls back on XLA.
    """
    return attention == "cudnn" and x.dtype == jnp.bfloat16


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, attention: str, **options: Any
) -> jax.Array:
    """Calls `jax.nn.dot_product_attention` as a model's field `attention` asks."""
    fused = fuses(attention, query)
    return jax.nn.dot_product_attention(
        query, key, value, implementation="cudnn" if fused else "xla", **options
    )


def choose_attention(asked: str, model: Any, device: Any) -> str:
    """Resolves the key `model.attention`, which may be `auto`, to `xla` or `cudnn`."""
    requirement = _unmet_cudnn_requirement(model, device)
    if asked == "cudnn" and requirement:
        raise InputError(f"model.attention=cudnn needs {requirement}; or set it to auto.")
    return "xla" if asked == "xla" or requirement else "cudnn"


def _unmet_cudnn_requirement(model: Any, device: Any) -> str | None:
    """Names the first thing that the fused kernel needs and lacks, or returns None."""
    if not hasattr(model, "attention"):
        return "a built-in transformer"
    if model.dtype != jnp.bfloat16:
        return "model.dtype=bfloat16"
    head_width = model.width // model.num_heads
    if head_width % 8 or head_width > 128:
        return f"heads whose width is a multiple of 8, up to 128, and not {head_width}"
    # NVIDIA's compute capability reads like "9.0", and AMD's like "gfx942".
    capability = str(getattr(device, "compute_capability", ""))
    is_nvidia = "." in capability
    if not is_nvidia or int(capability.partition(".")[0]) < 8:
        return "an NVIDIA GPU, from the A100 on"
    return None
