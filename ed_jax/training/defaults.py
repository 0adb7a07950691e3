"""Every config key, with its default. docs/configs.md and docs/rl.md describe them.

A stored run is compared with these defaults, and its default folder is named by its
differences from them. So a released default never changes, and a new key's default is the
behaviour from before it existed.
"""

from collections.abc import Container, Mapping
from types import MappingProxyType

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

_METHOD = dict(
    damping=1e-6,
    pca_dim=3,
    basis="chebyshev",
    nodes="random_cosine",
    output="softmax",
    normalize=False,
)

# Our fast preset, for `override`: a step puts 1.25 batches through the model, and not 2.
# docs/performance.md says what it keeps of the gain.
FAST_ED: Mapping[str, float] = MappingProxyType({"ed.task_stride": 2, "ed.path_fraction": 3 / 8})


def default_config() -> ConfigDict:
    """A new config with every key at its default. All regularisers are off."""
    sections = dict(
        name="run",
        seed=0,
        init_from="",
        data=dict(
            name="",
            path="",
            train_split="train",
            validation_split="",
            test_split="test",
            validation_fraction=0.1,
            test_fraction=0.2,
            train_examples=0,
            num_classes=0,
            layout="auto",
            pixel_range=(),
            shortcut=False,
            image_size=0,
            central_fraction=1.0,
            mean=(0.5,),
            std=(0.5,),
            interpolation="bilinear",
            text_columns="",
            label_column="",
            max_length=128,
            class_names="",
            extra_tests="",
            extra_path="",
            workers=placeholder(int),
        ),
        augment=dict(
            pad=0,
            flip=False,
            inception_crop=False,
            min_area=0.05,
            randaugment_ops=0,
            randaugment_magnitude=10.0,
        ),
        model=dict(
            name="vit",
            pretrained="",
            prompts="",
            width=384,
            depth=12,
            patch_size=16,
            num_heads=6,
            mlp_ratio=4.0,
            pool="mean",
            positions="sincos",
            stages=(2, 2, 2, 2),
            stem="cifar",
            batch_norm_momentum=0.9,
            dropout=0.0,
            dtype="float32",
            remat=False,
        ),
        train=dict(
            steps=placeholder(int),
            epochs=placeholder(float),
            batch_size=128,
            microbatches=1,
            label_smoothing=0.0,
        ),
        optimizer=dict(
            name="adamw",
            learning_rate=1e-3,
            weight_decay=0.0,
            schedule="cosine",
            warmup_steps=0,
            clip_norm=0.0,
            b1=0.9,
            b2=0.999,
        ),
        ed=dict(
            weight=0.0,
            ramp_fraction=0.3,
            anchored=True,
            ends="data",
            statistics="batch",
            every=1,
            start_fraction=0.0,
            stop_fraction=1.0,
            first_block=0,
            task_stride=1,
            path_fraction=0.5,
            num_paths=placeholder(int),
            num_nodes=4,
            degree=3,
            kernel="auto",
            **_METHOD,
        ),
        sam=dict(rho=0.0, adaptive=False),
        mixup=dict(alpha=0.0),
        jacobian=dict(weight=0.0),
        measure=dict(
            num_paths=400,
            num_nodes=200,
            degree=40,
            chunk_size=256,
            **_METHOD,
            predictors="off",
            sharpness_radii=(1e-5, 1e-4, 1e-3),
            adaptive_radii=(5e-4, 2e-3, 8e-3),
            examples=1024,
            batch_size=128,
            normalize_logits=False,
        ),
        eval=dict(
            every=1000, batch_size=placeholder(int), train_examples=10_000, interpolation_steps=0
        ),
        log=dict(every=100, tensorboard=True),
        checkpoint=dict(every=1000, keep=2),
    )
    return ConfigDict(sections).lock()


def ppo_config() -> ConfigDict:
    """A new PPO config, with the usual settings for Procgen's easy mode. ED is off."""
    sections = dict(
        name="run",
        seed=0,
        env=dict(name="starpilot", mode="easy", num_levels=200, num_envs=64),
        model=dict(
            name="impala", channels=(16, 32, 32), blocks=2, width=256, patch_size=1, dtype="float32"
        ),
        train=dict(steps=1526, batch_size=placeholder(int), microbatches=1),
        ppo=dict(
            rollout_length=256,
            epochs=3,
            minibatches=8,
            gamma=0.999,
            gae_lambda=0.95,
            clip=0.2,
            entropy_weight=0.01,
            value_weight=0.5,
            normalize_rewards=True,
        ),
        optimizer=dict(
            learning_rate=5e-4, weight_decay=0.0, schedule="constant", clip_norm=0.5, epsilon=1e-5
        ),
        ed=dict(
            weight=0.0,
            ramp_fraction=0.3,
            num_paths=placeholder(int),
            num_nodes=4,
            degree=3,
            kernel="auto",
            **_METHOD,
        ),
        measure=dict(num_paths=400, num_nodes=200, degree=40, chunk_size=256, **_METHOD),
        eval=dict(every=50, episodes=200),
        log=dict(every=1, tensorboard=True),
        checkpoint=dict(every=50, keep=2),
    )
    return ConfigDict(sections).lock()


def is_ppo(config: Container[str]) -> bool:
    """Whether a config, nested or under dotted keys, is of a PPO run."""
    return "env" in config or "env.name" in config


def defaults_for(config: Container[str]) -> ConfigDict:
    return ppo_config() if is_ppo(config) else default_config()
