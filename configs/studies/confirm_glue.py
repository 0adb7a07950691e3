"""ED, not retuned, for a 2-layer BERT on MRPC: 16 runs, sized for a CPU."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    overrides = {
        "model.pretrained": "google/bert_uncased_L-2_H-128_A-2",
        "data.max_length": 64,
        "optimizer.learning_rate": 3e-4,
    }
    return presets.confirmation("glue_bert", overrides, presets.TUNED_RATE)
