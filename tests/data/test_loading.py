"""Batches: their order, their division among hosts, workers, and memory."""

import functools
import math
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_same, write_photos

from ed_jax import InputError
from ed_jax.data import loader, workers
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batches, shuffled_indices
from ed_jax.data.sources import ArraySource
from ed_jax.data.spec import DataSpec
from ed_jax.training import sharding

NUMBERED = ArraySource(
    np.arange(37.0, dtype=np.float32)[:, None], np.arange(37, dtype=np.int32), "x"
)
AUGMENTING = ImagePipeline(8, inception_crop=True, randaugment_ops=2)


def batches(source, pipeline, steps, **options):
    by_row = sharding.by_row(sharding.data_mesh())
    stream = loader.train_batches(
        source, pipeline, by_row, batch_size=8, seed=3, steps=steps, **options
    )
    return jax.device_get(list(stream))


@pytest.fixture
def photos(tmp_path):
    return load_dataset(DataSpec(path=str(write_photos(tmp_path)))).splits["train"]


def test_each_epoch_is_a_new_permutation():
    epochs = shuffled_indices(0, np.arange(3 * 37), 37).reshape(3, 37)
    assert (np.sort(epochs) == np.arange(37)).all() and len({tuple(e) for e in epochs}) == 3
    assert (shuffled_indices(1, np.arange(37), 37) != epochs[0]).any()


def test_resident_and_streamed_arrays_agree_from_any_step(monkeypatch):
    resident = batches(NUMBERED, ImagePipeline(), range(8))
    monkeypatch.setattr(loader, "MAX_RESIDENT_BYTES", 0)
    assert_same(batches(NUMBERED, ImagePipeline(), range(6, 8)), resident[6:])


@pytest.mark.thorough
def test_zero_and_two_workers_give_the_same_batches(photos):
    alone = batches(photos, AUGMENTING, range(7))
    assert_same(batches(photos, AUGMENTING, range(2, 7), num_workers=2), alone[2:])
    assert len({x.tobytes() for batch in alone for x in batch["inputs"]}) > 50


WORKER_STATE = """
import functools, os, sys, numpy as np
from ed_jax import InputError
from ed_jax.data import workers

def read(number):
    from jax._src import xla_bridge
    if number == 2:
        raise InputError("bad photo")
    started = xla_bridge.backends_are_initialized()
    return {"pid": np.array(os.getpid()), "backend": np.array(started)}

if __name__ == "__main__":
    stream = workers.prefetch(read, 3, 2)
    for batch in (next(stream), next(stream)):
        assert batch["pid"] != os.getpid() and not batch["backend"]
    try:
        next(stream)
    except InputError as error:
        print(error)
"""


@pytest.mark.thorough
def test_workers_start_no_backend_and_pass_errors_on(tmp_path):
    (tmp_path / "main.py").write_text(WORKER_STATE)
    output = subprocess.check_output([sys.executable, tmp_path / "main.py"], text=True, timeout=300)
    assert output == "bad photo\n"


def test_errors_pass_through_the_prefetching_thread():
    def read(number):
        raise InputError("bad photo")

    with pytest.raises(InputError, match=r"^bad photo$"):
        next(workers.prefetch(read, 2, 0))


def test_hosts_read_parts_of_one_global_batch(photos):
    read = functools.partial(Batches, photos, AUGMENTING, 8)
    whole = read(np.arange(8)).for_training(0, 5)
    parts = [read(rows, threads=2).for_training(0, 5) for rows in np.split(np.arange(8), 4)]
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), *parts), whole)


@pytest.mark.parametrize(("batch_size", "hosts"), [(1, 1), (8, 2), (12, 3), (64, 4)])
def test_a_set_of_prime_size_is_evaluated_exactly_once(batch_size, hosts):
    seen = []
    for rows in np.split(np.arange(batch_size), hosts):
        plan = Batches(NUMBERED, ImagePipeline(), batch_size, rows)
        for batch in map(plan.for_evaluation, range(math.ceil(37 / batch_size))):
            seen += batch["labels"][batch["mask"]].tolist()
    assert sorted(seen) == list(range(37))


def test_padding_reads_no_example_again():
    reads = []

    class Counted(list):
        describe = str

        def __getitem__(self, index):
            reads.append(index)
            return NUMBERED[index]

    plan = Batches(Counted(range(37)), ImagePipeline(), 32, np.arange(32))
    last = plan.for_evaluation(1)
    assert reads == last["labels"][last["mask"]].tolist() == [32, 33, 34, 35, 36]
    assert last["inputs"].shape == (32, 1)
