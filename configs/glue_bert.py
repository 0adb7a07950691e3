"""Fine-tunes BERT-base with ED in embedding space, on GLUE or on your own labelled texts.

    ed-jax train --config=glue_bert --config.data.name=glue/rte
    ed-jax train --config=glue_bert --config.data.path=reviews.csv

GLUE's dev set is the test set, and a tenth of train is held out for validation. The rate, the
batch and the length are the usual ones for GLUE. See docs/paper.md.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="glue/mrpc", max_length=128)
    config.model.update(name="bert", pretrained="google-bert/bert-base-uncased", dropout=0.1)
    config.train.update(epochs=3.0, batch_size=32)
    config.optimizer.update(learning_rate=2e-5, weight_decay=0.01, warmup_steps=20, clip_norm=1.0)
    config.ed.weight = 0.3
    config.measure.update(num_paths=32, num_nodes=32, degree=10, chunk_size=32)
    config.eval.update(every=200, train_examples=500)
    config.log.every = 10
    config.checkpoint.update(every=200, keep=1)
    return config
