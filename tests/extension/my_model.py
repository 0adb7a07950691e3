"""A model from outside the package."""

import flax.linen as nn


class Gated(nn.Module):
    num_outputs: int

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        return nn.Dense(self.num_outputs)(nn.Dense(16)(x) * nn.sigmoid(nn.Dense(16)(x)))


def factory(num_outputs, key):
    return Gated(num_outputs)
