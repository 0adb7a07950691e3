"""Hands an object to worker processes, so that they share one copy of its large arrays."""

import contextlib
import mmap
import pathlib
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle
import numpy as np

_MIN_BYTES = 2**20  # Smaller arrays are copied.
_PICKLE = "object.pickle"


class Shared:
    """Stands for an object that has been written to a folder. It unpickles as that object."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._folder,)

    def remove_files(self) -> None:
        """Deletes the folder, so that a later kill leaves nothing behind.

        Processes that have already unpickled the object keep their arrays.
        """
        shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def shared(value: Any) -> Iterator[Shared]:
    """Writes `value` under `$TMPDIR`. Each process that unpickles the result maps its arrays."""
    folder = pathlib.Path(tempfile.mkdtemp(prefix="ed_jax_"))
    handle = Shared(folder)
    try:
        _write(value, folder)
        yield handle
    finally:
        handle.remove_files()


def _write(value: Any, folder: pathlib.Path) -> None:
    try:
        with (folder / _PICKLE).open("wb") as file:
            _Pickler(file, folder).dump(value)
    except OSError as error:
        raise OSError(
            f"Cannot write the data workers' copy of the data in {folder.parent} ({error}). "
            "Set TMPDIR to a folder with room for it, or data.workers=0."
        ) from error


class _Pickler(cloudpickle.Pickler):
    """Writes each large array to a file of its own, which unpickling maps into memory."""

    def __init__(self, file: IO[bytes], folder: pathlib.Path) -> None:
        super().__init__(file)
        self._folder = folder

    def reducer_override(self, value: Any) -> Any:
        is_mapped_file = isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap)
        if is_mapped_file:
            order = "F" if np.isfortran(value) else "C"
            return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, order)
        is_array = type(value) in (np.ndarray, np.memmap)
        if is_array and value.nbytes >= _MIN_BYTES and not value.dtype.hasobject:
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                np.save(file, value)
            return _map_array, (file.name,)
        return super().reducer_override(value)


def _map_array(path: str) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="c"))  # A page is copied only if it is written to.


def _load(folder: pathlib.Path) -> Any:
    return pickle.loads((folder / _PICKLE).read_bytes())
