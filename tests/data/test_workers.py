"""Data workers share the source's arrays, leave no file behind, and use no accelerator."""

import mmap
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ed_jax.data import workers


@pytest.mark.slow
def test_workers_map_large_arrays_and_keep_to_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")  # A worker that obeyed it would fail to start JAX.
    pixels = np.arange(2**20, dtype=np.int32).reshape(2**10, -1)
    np.save(tmp_path / "file.npy", pixels)
    arrays = [pixels, pixels.T[:, ::2], np.load(tmp_path / "file.npy", mmap_mode="r")]
    on_device = jnp.arange(4)

    def is_mapped(array):
        return isinstance(array, mmap.mmap) or (array is not None and is_mapped(array.base))

    def read(number):
        values = [int(array[1, number]) for array in arrays]
        return values, all(map(is_mapped, arrays)), int(on_device[number]), jax.default_backend()

    for number, item in enumerate(workers.prefetch(read, 4, workers=2)):
        assert item == ([array[1, number] for array in arrays], True, number, "cpu")
        assert bool(list((tmp_path / "scratch").glob("ed_jax_*"))) == (number == 0)
