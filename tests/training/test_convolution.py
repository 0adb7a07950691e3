"""The convolutions that a CPU runs, against XLA's own."""

import jax
import numpy as np
import pytest

from ed_jax.models import convolution

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU uses them")


@pytest.mark.thorough_except("2-3-1-1", "7-3-2-SAME")
@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    ("side", "size", "stride", "pad"),
    [(1, 3, 1, 1), (2, 3, 1, 1), (4, 3, 2, 1), (4, 1, 2, 0), (3, 7, 2, 3), (7, 3, 2, "SAME")],
)
def test_values_and_gradients(side, size, stride, pad, in_loop):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, side, side + 1, 3)), rng.normal(size=(size, size, 3, 5))
    padding = pad if isinstance(pad, str) else [(pad, pad)] * 2

    def results(convolve):
        def loss(x, kernel):
            layout = ("NHWC", "HWIO", "NHWC")
            return jax.numpy.sin(
                convolve(x, kernel, (stride, stride), padding, dimension_numbers=layout)
            ).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, kernel))

    ours, theirs = results(convolution.for_backend(in_loop)), results(jax.lax.conv_general_dilated)
    for value, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-3)
