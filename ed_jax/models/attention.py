"""Attention, through XLA's ordinary operations or cuDNN's fused kernel."""

from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError


def fuses(attention: str, x: jax.Array) -> bool:
    """Whether cuDNN serves. It has no float32 kernel, so a model that is measured falls back."""
    return attention == "cudnn" and x.dtype == jnp.bfloat16


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, attention: str, **options: Any
) -> jax.Array:
    """`jax.nn.dot_product_attention`, for a model's field `attention`."""
    fused = fuses(attention, query)
    return jax.nn.dot_product_attention(
        query, key, value, implementation="cudnn" if fused else "xla", **options
    )


def choose_attention(asked: str, model: Any, device: Any) -> str:
    """`xla` or `cudnn`, for the key `model.attention`."""
    obstacle = _obstacle(model, device)
    if asked == "cudnn" and obstacle:
        raise InputError(f"model.attention=cudnn needs {obstacle}; or set it to auto.")
    return "xla" if asked == "xla" or obstacle else "cudnn"


def _obstacle(model: Any, device: Any) -> str:
    if not hasattr(model, "attention"):
        return "a built-in transformer"
    if model.dtype != jnp.bfloat16:
        return "model.dtype=bfloat16"
    if (size := model.width // model.num_heads) % 8 or size > 128:
        return f"heads whose width is a multiple of 8, up to 128, and not {size}"
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return "" if dot and int(major) >= 8 else "an NVIDIA GPU, from the A100 on"
