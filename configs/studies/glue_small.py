"""Baseline, mixup and ED with a 2-layer BERT on one task: 15 runs, sized for a CPU.

ed-jax sweep --config=glue_small --config.data.name=glue/rte
"""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    return presets.text(
        {
            "model.pretrained": "google/bert_uncased_L-2_H-128_A-2",
            "optimizer.learning_rate": 3e-4,
            "measure.num_paths": 16,
        }
    )
