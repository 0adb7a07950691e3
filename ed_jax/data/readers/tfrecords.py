"""Random access to local TFRecord files, without TensorFlow."""

import concurrent.futures
import contextlib
import itertools
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

# A record is its length (8 bytes), a checksum (4), its data, and a checksum (4).
_LENGTH_BYTES = 8
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_INDEXING_THREADS = 32
_INDEXING_LOCK = threading.Lock()  # Workers are started from several threads at once.


class TFRecordFiles:
    """The records of several files in order, given each file's path and number of records.

    Each file is indexed once: when it is first read, or before it is copied to worker processes.
    """

    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self._paths = list(paths)
        self._counts = list(counts)
        # The number of each file's first record, and last the number of all records.
        self._starts = np.array([0, *itertools.accumulate(counts)])
        self._offsets: dict[int, np.ndarray] = {}  # For the files that have been indexed.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        row = index - int(self._starts[shard])
        with open(self._paths[shard], "rb", buffering=0) as file:
            if shard not in self._offsets:
                self._offsets[shard] = self._index(file.fileno(), shard)
            start, end = self._offsets[shard][row : row + 2].tolist()
            length = end - start - _HEADER_BYTES - _FOOTER_BYTES
            return os.pread(file.fileno(), length, start + _HEADER_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        """Indexes every file before pickling, so that no worker has to."""

        def read_first_record(shard: int) -> None:
            # A damaged file is reported by the worker that meets it.
            with contextlib.suppress(OSError, ValueError):
                self[int(self._starts[shard])]

        with _INDEXING_LOCK, concurrent.futures.ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            unindexed = [
                shard
                for shard, count in enumerate(self._counts)
                if count and shard not in self._offsets
            ]
            list(pool.map(read_first_record, unindexed))
        return vars(self)

    def _index(self, descriptor: int, shard: int) -> np.ndarray:
        """Returns the offset of each record in an open file, and last the file's size."""
        file_size = os.fstat(descriptor).st_size
        offsets = [0]
        while offsets[-1] + _HEADER_BYTES <= file_size:
            (length,) = struct.unpack("<Q", os.pread(descriptor, _LENGTH_BYTES, offsets[-1]))
            offsets.append(offsets[-1] + _HEADER_BYTES + length + _FOOTER_BYTES)
        if offsets[-1] != file_size or len(offsets) - 1 != self._counts[shard]:
            raise ValueError(f"{self._paths[shard]} is cut short or damaged")
        return np.array(offsets)
