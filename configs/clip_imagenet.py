"""Fine-tunes CLIP ViT-B/32 on ImageNet with ED, and tests it on five shifts.

    ed-jax train --config=clip_imagenet --config.data.extra_path=DIR

DIR holds the unpacked shifts. For ViT-B/16, set model.pretrained=openai/clip-vit-base-patch16.
The recipe is WiSE-FT's, sized for eight GPUs. See docs/paper.md.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="imagenet2012", num_classes=1000, image_size=224)
    config.data.update(test_split="validation", validation_fraction=0.01)
    config.data.extra_tests = "imagenet_v2,imagenet_r,imagenet_a,imagenet_sketch,objectnet"
    config.data.class_names = "google/vit-base-patch16-224"  # Only its list of labels is read.
    config.augment.update(inception_crop=True, min_area=0.9)
    config.model.update(name="clip", pretrained="openai/clip-vit-base-patch32", dtype="bfloat16")
    config.train.update(epochs=10.0, batch_size=512)
    config.optimizer.update(learning_rate=3e-5, weight_decay=0.1, warmup_steps=500, clip_norm=1.0)
    config.optimizer.decay = "all"
    config.ed.weight = 1.0
    config.eval.update(every=2500, interpolation_steps=10)
    return config
