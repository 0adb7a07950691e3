"""Baseline, mixup and ED with BERT-base on one task: 15 runs.

    ed-jax sweep --config=glue --config.data.name=glue/rte

The usual recipe trains MRPC for longer: add --config.train.epochs=5.
"""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    return presets.text({})
