"""Pretrained weights from Hugging Face or a local folder, for the Linen models."""

from ed_jax.pretrained.checkpoint import Pretrained, open_pretrained

__all__ = ["Pretrained", "open_pretrained"]
