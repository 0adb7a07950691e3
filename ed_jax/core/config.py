"""The settings of the method."""

import dataclasses
import functools
from typing import Any

import jax

from ed_jax.core.bases import BASES, WEIGHTS, Basis, Weights, check_enough_nodes
from ed_jax.core.degree import KERNELS
from ed_jax.core.errors import (
    MAX_NODES,
    MAX_PATHS,
    InputError,
    check_choice,
    check_integer,
    check_number,
    find_part,
)
from ed_jax.core.nodes import NODES, Nodes
from ed_jax.core.outputs import OUTPUTS
from ed_jax.core.paths import PATHS, Path

# The parts that may be functions, each with the shipped ones.
PARTS: dict[str, Any] = {"path": PATHS, "nodes": NODES, "basis": BASES, "weights": WEIGHTS}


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
      path: `line`, or `(x1, x2, alphas [r]) -> points [r, ...]`, with `x1` at α = 1.
      nodes: `random_cosine`, `chebyshev`, `uniform`, or `(key, r) -> alphas [r]` in [0, 1].
      basis: `chebyshev`, `legendre`, or `(alphas [r], K) -> T [r, K + 1]`.
      weights: `linear`, or `(k [K + 1]) -> w [K + 1]`, so that ED is `Σ w_k·|c_k|`.
      output: fit the `softmax` of the model's outputs, their `sigmoid`, or the `raw` outputs.
      normalize: divide each path's ED by `Σ |c_k|`.
      scale_free: for measuring only. Fit the outputs before any softmax or sigmoid, and divide ED
        by their size on the data. See `for_ranking`.
      kernel: `auto` lets the penalty use a tuned route, and lets a measurement run the model at
        a quarter of a smooth path's nodes. `plain` is the paper's procedure in ordinary JAX.
    """

    num_paths: int | None = None
    num_nodes: int = 4
    degree: int = 3
    damping: float = 1e-6
    pca_dim: int = 3
    path: Path = "line"
    nodes: Nodes = "random_cosine"
    basis: Basis = "chebyshev"
    weights: Weights = "linear"
    output: str = "softmax"
    normalize: bool = False
    scale_free: bool = False
    kernel: str = "auto"

    def __post_init__(self) -> None:
        if self.num_paths is not None:
            check_integer("num_paths", self.num_paths, 1, MAX_PATHS)
        check_integer("num_nodes", self.num_nodes, 2, MAX_NODES)
        check_enough_nodes(self.num_nodes, self.degree)
        check_number("damping", self.damping)
        check_integer("pca_dim", self.pca_dim, 0)
        check_choice("output", self.output, OUTPUTS)
        check_choice("kernel", self.kernel, KERNELS)
        for name in ("normalize", "scale_free"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.normalize and self.scale_free:
            raise InputError("normalize and scale_free each remove the scale; choose one.")
        for name, shipped in PARTS.items():
            part = find_part(name, getattr(self, name), shipped)
            try:
                hash(part)
            except TypeError:  # Such as a module that holds arrays. A partial hashes by identity.
                object.__setattr__(self, name, functools.partial(part))

    @classmethod
    def for_measuring(cls, **overrides: Any) -> "EDConfig":
        """The paper's preset for measuring: 400 paths of 200 nodes, fitted to degree 40."""
        preset: dict[str, Any] = {"num_paths": 400, "num_nodes": 200, "degree": 40}
        return cls(**(preset | overrides))

    @classmethod
    def for_ranking(cls, **overrides: Any) -> "EDConfig":
        """Our form for ordering models that fit the same data. It needs no labels.

        It is the ED of the logits, centred over the classes and without PCA, over their mean
        margin: the top logit less the second, at the paths' ends. Scaling or shifting the logits
        does not change it. One logit `z` counts as the two logits `(0, z)`, as does each under
        `output="sigmoid"`. For regression set `output="raw"`, whose unit is half the mean distance
        between the outputs at a path's two ends, so that a linear model scores 1.

        Examples:
          >>> import ed_jax
          >>> config, key = ed_jax.EDConfig.for_ranking(output="raw"), jax.random.key(0)
          >>> line, data = lambda w, x: w * x + 2, jax.numpy.arange(5.0)
          >>> round(float(ed_jax.estimate_ed(line, 30.0, data, key, config=config)), 2)
          1.0
        """
        preset: dict[str, Any] = {"num_paths": 400, "num_nodes": 32, "degree": 12, "pca_dim": 0}
        preset["scale_free"] = True
        return cls(**(preset | overrides))

    def ranking_beside(self, output: str) -> "EDConfig":
        """`for_ranking` on this config's paths and nodes, so that one pass measures both."""
        names = ("num_paths", "num_nodes", "nodes", "path", "kernel")
        shared = {name: getattr(self, name) for name in names}
        degree = min(self.for_ranking().degree, self.num_nodes - 1)
        return self.for_ranking(**shared, degree=degree, output=output)

    @property
    def fit_options(self) -> dict[str, Any]:
        """The keyword arguments of `fit_path`."""
        return {name: getattr(self, name) for name in ("degree", "damping", "pca_dim", "basis")}
