"""A penalty from outside the package: outputs should not move under noise."""

import jax
import jax.numpy as jnp

from ed_jax.training import Penalty


class Smoothness(Penalty):
    per_example = True

    def __init__(self, strength):
        self.strength = strength

    def draw(self, inputs, targets, key):
        return 0.3 * jax.random.normal(key, inputs.shape)

    def weight(self, hyperparameters, step):
        return self.strength

    def __call__(self, context):
        change = context.f(context.inputs + context.draws) - context.f(context.inputs)
        return jnp.mean(change**2)
