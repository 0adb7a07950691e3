"""`model.linear_probe`: starts the head as a logistic regression on the model's features.

Fine-tuning then begins with small gradients, which keeps more of the pretrained features, and so
more accuracy under distribution shift (Kumar et al. 2022).
"""

import numpy as np
from jax.sharding import Mesh

from ed_jax.config.keys import Settings
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Variables
from ed_jax.training import sharding
from ed_jax.training.scores import Scorer

MAX_EXAMPLES = 20_000
# This is scikit-learn's C, for standardised features. It is small, so that the head is not sure of
# every training example, which would leave fine-tuning without a gradient.
_INVERSE_PENALTY = 0.01
_ABSENT_CLASS_MARGIN = 20.0


def with_probed_head(
    variables: Variables, config: Settings, problem: Problem, mesh: Mesh
) -> Variables:
    """Returns the variables with a head that is fitted to unaugmented training examples."""
    width, num_outputs = variables["params"]["head"]["kernel"].shape

    def with_head(kernel: np.ndarray, bias: np.ndarray) -> Variables:
        head = {"kernel": np.float32(kernel), "bias": np.float32(bias)}
        return {
            **variables,
            "params": {**variables["params"], "head": sharding.replicate(head, mesh)},
        }

    # With the identity for a head, the model's outputs are its features.
    scorer = Scorer(config, problem._replace(task=problem.task.with_outputs(width)), mesh)
    examples = sources.sample(problem.dataset.splits["train"], MAX_EXAMPLES)
    features, labels = scorer.outputs_and_labels(
        with_head(np.eye(width), np.zeros(width)), examples
    )
    return with_head(*fit_head(features, labels, num_outputs))


def fit_head(
    features: np.ndarray, labels: np.ndarray, num_outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel `[width, num_outputs]` and the bias of a logistic regression."""
    from sklearn.linear_model import LogisticRegression

    if len(np.unique(labels)) < 2:
        raise InputError("model.linear_probe needs training examples of two classes; unset it.")
    mean = features.mean(axis=0, dtype=np.float64)
    scale = (features - mean).std() or 1.0
    fit = LogisticRegression(C=_INVERSE_PENALTY, max_iter=500)
    fit.fit((features - mean) / scale, labels)
    weights, intercepts = fit.coef_, fit.intercept_
    if len(weights) == 1:  # For two classes, scikit-learn fits the difference of their logits.
        weights = np.concatenate([-weights, weights]) / 2
        intercepts = np.concatenate([-intercepts, intercepts]) / 2

    kernel = np.zeros((features.shape[1], num_outputs))
    bias = np.full(num_outputs, -_ABSENT_CLASS_MARGIN)
    kernel[:, fit.classes_] = weights.T / scale
    bias[fit.classes_] = intercepts - weights @ mean / scale
    return kernel, bias
