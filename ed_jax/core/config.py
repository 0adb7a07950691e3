"""The settings of the method."""

import dataclasses
from typing import Any

import jax

from ed_jax.core._limits import MAX_DESIGN, MAX_NODES, MAX_PATHS, check_count
from ed_jax.core._outputs import OUTPUTS
from ed_jax.core.bases import BASES
from ed_jax.core.errors import InputError, check_choice, check_integer, check_number
from ed_jax.core.nodes import NODE_SAMPLERS

_KERNELS = ("auto", "plain")


def check_enough_nodes(num_nodes: int, degree: int) -> None:
    """Requires more nodes than the degree, and a fit that is small enough to compute."""
    check_integer("degree", degree, 1)
    if num_nodes <= degree:
        raise InputError(
            f"num_nodes={num_nodes} cannot determine a polynomial of degree={degree}; "
            f"use at least {degree + 1} nodes, or a lower degree."
        )
    check_count("num_nodes × degree", num_nodes * degree, 1, MAX_DESIGN)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class EDConfig:
    """How ED is computed. The defaults are the paper's preset for training.

    Frozen, hashable and checked when built. It passes through `jax.jit` as a static value.

    Attributes:
      num_paths: how many paths, up to 10⁸; None is half the batch.
      num_nodes: `r`, the points on each path, up to 10⁵.
      degree: `K`, the degree of the fit; less than `r`.
      damping: `ε` in `(TᵀT + εI) c = Tᵀy`.
      pca_dim: the principal axes kept for each path; 0 means no PCA and no centring.
      basis: `chebyshev` or `legendre`.
      nodes: `random_cosine`, `chebyshev` or `uniform`.
      output: fit the `softmax` of the model's outputs, their `sigmoid`, or the `raw` outputs.
      normalize: divide each path's ED by `Σ |c_k|`.
      kernel: `auto` lets the penalty use a tuned route on a CPU; `plain` is ordinary JAX.
    """

    num_paths: int | None = None
    num_nodes: int = 4
    degree: int = 3
    damping: float = 1e-6
    pca_dim: int = 3
    basis: str = "chebyshev"
    nodes: str = "random_cosine"
    output: str = "softmax"
    normalize: bool = False
    kernel: str = "auto"

    def __post_init__(self) -> None:
        if self.num_paths is not None:
            check_count("num_paths", self.num_paths, 1, MAX_PATHS)
        check_count("num_nodes", self.num_nodes, 2, MAX_NODES)
        check_enough_nodes(self.num_nodes, self.degree)
        check_number("damping", self.damping)
        check_integer("pca_dim", self.pca_dim, 0)
        check_choice("basis", self.basis, BASES)
        check_choice("nodes", self.nodes, NODE_SAMPLERS)
        check_choice("output", self.output, OUTPUTS)
        check_choice("kernel", self.kernel, _KERNELS)
        if self.normalize not in (True, False):
            raise InputError(f"normalize must be True or False, not {self.normalize!r}.")

    @classmethod
    def for_measuring(cls, **overrides: Any) -> "EDConfig":
        """The paper's preset for measuring: 400 paths of 200 nodes, fitted to degree 40."""
        preset: dict[str, Any] = {"num_paths": 400, "num_nodes": 200, "degree": 40}
        return cls(**(preset | overrides))

    @property
    def fit_options(self) -> dict[str, Any]:
        """The keyword arguments of `fit_path`."""
        return {name: getattr(self, name) for name in ("degree", "damping", "pca_dim", "basis")}
