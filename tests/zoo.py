"""Small, correct models, in the styles that the guides of JAX, Linen, NNX and Equinox teach.

Each takes sequences `[n, 4, 6]`. Those in `ZOO` are built by a function of a PRNG key.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

X = np.random.default_rng(0).normal(size=(12, 4, 6)).astype(np.float32)
MASK = np.arange(4) < 2 + np.arange(12)[:, None] % 3
ZOO = {}


@dataclasses.dataclass
class Case:
    """`exact` is the same model without its rounding, if it has any."""

    apply: Callable
    params: Any
    output: str = "softmax"
    context: Any = None
    exact: Callable | None = None
    data: Any = dataclasses.field(default_factory=lambda: X)


def in_zoo(build):
    ZOO[build.__name__] = build
    return build


def weights(key, *shapes):
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(k, s) / s[-2] ** 0.5 for k, s in zip(keys, shapes, strict=True)]


def mlp(params, x):
    return 3 * jnp.tanh(x.mean(axis=1) @ params[0]) @ params[1]


def with_mlp(key, apply, **options):
    return Case(apply, weights(key, (6, 8), (8, 3)), **options)


@in_zoo
def jax_checkpoint(key):
    return with_mlp(key, jax.checkpoint(mlp))


@in_zoo
def jax_map_over_examples(key):
    return with_mlp(key, lambda p, x: jax.lax.map(lambda one: mlp(p, one[None])[0], x))


@in_zoo
def jax_scanned_layers(key):
    def apply(params, x):
        h, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x.mean(axis=1), params[0])
        return h @ params[1]

    return Case(apply, weights(key, (3, 6, 6), (6, 3)))


@in_zoo
def jax_fixed_point_loop(key):
    def apply(params, x):
        h = x.mean(axis=1)
        return jax.lax.fori_loop(0, 4, lambda _, z: jnp.tanh(z @ params[0] / 2 + h), h) @ params[1]

    return Case(apply, weights(key, (6, 6), (6, 3)))


@in_zoo
def jax_custom_vjp(key):
    @jax.custom_vjp
    def clip_gradient(x):
        return x

    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    return with_mlp(key, lambda p, x: clip_gradient(mlp(p, x)))


@in_zoo
def jax_custom_jvp(key):
    softplus = jax.custom_jvp(lambda x: jnp.log1p(jnp.exp(x)))
    softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))
    return with_mlp(key, lambda p, x: mlp(p, softplus(x)))


@in_zoo
def jax_class_masked_by_infinity(key):
    return with_mlp(key, lambda p, x: jnp.where(np.array([[1, 0, 1]]), mlp(p, x), -jnp.inf))


@in_zoo
def jax_class_masked_by_a_large_number(key):
    return with_mlp(key, lambda p, x: mlp(p, x) + np.array([[0, -1e9, 0]], np.float32))


@in_zoo
def jax_log_probabilities(key):
    return with_mlp(key, lambda p, x: jax.nn.log_softmax(mlp(p, x)))


@in_zoo
def jax_classifier_beside_a_sample(key):
    def both(params, x):
        return mlp(params, x), x + jax.random.normal(key, x.shape)

    return with_mlp(key, lambda p, x: jax.jit(both)(p, x)[0])


def dropout(key, x, rate=0.5):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


@in_zoo
def jax_dropout_in_an_untaken_branch(key):
    def apply(params, x):
        x = jax.lax.cond(params[2], lambda: dropout(key, x), lambda: x)
        return mlp(params, x)

    return Case(apply, [*weights(key, (6, 8), (8, 3)), jnp.array(False)])


@in_zoo
def jax_dropout_behind_a_flag(key):
    return with_mlp(key, lambda p, x: mlp(p, jnp.where(False, dropout(key, x), x)))


@in_zoo
def jax_dropout_at_a_rate_of_zero(key):
    return with_mlp(key, lambda p, x: mlp(p, dropout(key, x, rate=0.0)))


@in_zoo
def jax_noise_of_no_size(key):
    def apply(params, x):
        return mlp(params, x + params[2] * jax.random.normal(key, x.shape))

    return Case(apply, [*weights(key, (6, 8), (8, 3)), jnp.zeros(())])


@in_zoo
def jax_random_features(key):
    return with_mlp(key, lambda p, x: mlp(p, jnp.cos(x @ jax.random.normal(key, (6, 6)) / 2)))


@in_zoo
def jax_mixture_of_experts(key):
    def apply(params, x):
        router, experts = params
        h = x.mean(axis=1)
        scores, chosen = jax.lax.top_k(h @ router, 2)
        outputs = jnp.einsum("nd,nkdc->nkc", h, experts[chosen])
        return jnp.einsum("nk,nkc->nc", jax.nn.softmax(scores), outputs)

    return Case(apply, weights(key, (6, 4), (4, 6, 3)))


@in_zoo
def jax_masked_attention(key):
    def apply(params, x, mask):
        heads = (x @ params[0]).reshape(len(x), 4, 2, 4)
        seen = jax.nn.dot_product_attention(heads, heads, heads, mask=mask[:, None, None])
        return seen.reshape(len(x), 4, 8) @ params[1]

    return with_mlp(key, apply, context=MASK)


@in_zoo
def jax_small_averaged_logit(key):
    def apply(params, x):
        return mlp(params, x).mean(axis=1) / 20 + 0.5

    return with_mlp(key, apply, output="sigmoid")


@in_zoo
def jax_bfloat16_scan_on_bfloat16_data(key):
    def apply(params, x):
        def step(h, token):
            return jnp.tanh(h + token @ params[0]), None

        h, _ = jax.lax.scan(step, jnp.zeros((len(x), 8), params[0].dtype), x.swapaxes(0, 1))
        return h @ params[1]

    def exact(params, x):
        return apply([w.astype(jnp.float32) for w in params], x)

    params = [w.astype(jnp.bfloat16) for w in weights(key, (6, 8), (8, 3))]
    return Case(apply, params, exact=exact, data=X.astype(jnp.bfloat16))


def linen(key, module, *context, exact=None, **options):
    variables = module.init(key, X, *context)
    return Case(module.apply, variables, exact=exact and exact.apply, **options)


def pooled(x):
    return x.mean(axis=1)


@in_zoo
def linen_convolution_and_batch_norm(key):
    layers = [nn.Conv(8, 3), nn.BatchNorm(use_running_average=True), nn.relu, pooled, nn.Dense(3)]
    return linen(key, nn.Sequential([*layers, nn.Dropout(0.5, deterministic=True)]))


@in_zoo
def linen_bidirectional_lstm(key):
    both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(4)), nn.RNN(nn.GRUCell(4)))
    return linen(key, nn.Sequential([both, nn.Dense(3)]))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.gelu(nn.Dense(6)(nn.LayerNorm()(x))), None


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(LinenBlock), length=2, **axes)()(x, None)
        return nn.Dense(3)(pooled(x))


@in_zoo
def linen_scan_of_remat(key):
    return linen(key, LinenStack())


class LinenAttention(nn.Module):
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x, mask):
        allowed = nn.combine_masks(nn.make_causal_mask(mask), mask[:, None, None])
        x += nn.MultiHeadAttention(2, dtype=self.dtype)(x, mask=allowed)
        return nn.Dense(3, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


@in_zoo
def linen_causal_attention(key):
    return linen(key, LinenAttention(), MASK, context=MASK)


@in_zoo
def linen_bfloat16_attention(key):
    return linen(key, LinenAttention(jnp.bfloat16), MASK, context=MASK, exact=LinenAttention())


@in_zoo
def linen_float16_regression(key):
    def network(dtype):
        return nn.Sequential(
            [nn.Conv(8, 3, dtype=dtype), nn.gelu, pooled, nn.Dense(1, dtype=dtype)]
        )

    return linen(key, network(jnp.float16), exact=network(jnp.float32), output="raw")


def call(model, *arguments):
    return model(*arguments)


def in_eval(model, apply=call, **options):
    model.eval()
    return Case(apply, model, **options)


def nnx_mlp(rngs):
    layers = [pooled, nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))


@in_zoo
def nnx_dropout_and_batch_norm(key):
    return in_eval(nnx_mlp(nnx.Rngs(key)))


@in_zoo
def nnx_jit(key):
    return in_eval(nnx_mlp(nnx.Rngs(key)), nnx.jit(call))


@in_zoo
def nnx_rnn(key):
    rngs = nnx.Rngs(key)
    rnn = nnx.RNN(nnx.LSTMCell(6, 4, rngs=rngs))
    return in_eval(nnx.Sequential(rnn, nnx.Linear(4, 3, rngs=rngs)))


class NnxRemat(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx_mlp(rngs)

    @nnx.remat
    def __call__(self, x):
        return self.body(x)


@in_zoo
def nnx_remat(key):
    return in_eval(NnxRemat(nnx.Rngs(key)))


class NnxStack(nnx.Module):
    def __init__(self, key):
        build = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))
        self.layers = build(jax.random.split(key, 3))
        self.head = nnx.Linear(6, 3, rngs=nnx.Rngs(key))


@in_zoo
def nnx_scan(key):
    @functools.partial(nnx.scan, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def through(x, layer):
        return x + nnx.gelu(layer(x))

    return in_eval(NnxStack(key), lambda model, x: model.head(through(pooled(x), model.layers)))


@in_zoo
def nnx_ensemble(key):
    members = nnx.vmap(lambda key: nnx_mlp(nnx.Rngs(key)))(jax.random.split(key, 2))
    return in_eval(members, lambda model, x: nnx.vmap(call, in_axes=(0, None))(model, x).mean(0))


@in_zoo
def nnx_masked_attention(key):
    model = nnx.MultiHeadAttention(
        2, 6, out_features=3, dropout_rate=0.1, decode=False, rngs=nnx.Rngs(key)
    )
    return in_eval(model, lambda model, x, mask: model(x, mask=mask[:, None, None]), context=MASK)


class NnxCounter(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx_mlp(rngs)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return self.body(x)


@in_zoo
def nnx_counting_its_calls(key):
    return in_eval(NnxCounter(nnx.Rngs(key)))


@in_zoo
def equinox_mlp_with_dropout(key):
    layers = [eqx.nn.Lambda(jnp.ravel), eqx.nn.Dropout(0.5), eqx.nn.MLP(24, 3, 8, 2, key=key)]
    model = eqx.nn.inference_mode(eqx.nn.Sequential(layers))
    return Case(eqx.filter_jit(lambda model, x: jax.vmap(model)(x)), model)


@in_zoo
def equinox_gru(key):
    def one(cell, sequence):
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(3), sequence)[0]

    def apply(cell, x):
        return jax.vmap(functools.partial(eqx.filter_checkpoint(one), cell))(x)

    return Case(apply, eqx.nn.GRUCell(6, 3, key=key))


@in_zoo
def equinox_masked_attention(key):
    def apply(model, x, mask):
        return jax.vmap(lambda x, mask: model(x, x, x, jnp.tile(mask[None], (4, 1))))(x, mask)

    return Case(apply, eqx.nn.MultiheadAttention(2, 6, output_size=3, key=key), context=MASK)
