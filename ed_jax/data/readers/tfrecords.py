"""Random access to local TFRecord files, which have no index of their own."""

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
_HEADER, _FOOTER = 12, 4
_INDEXING = threading.Lock()  # Workers are started from several threads at once.


class TFRecordFiles:
    """The records of several files in order. Each file is indexed once.

    That is when it is first read, or before the records are copied to worker processes.
    """

    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self._paths, self._counts = list(paths), list(counts)
        self._starts = np.array([0, *itertools.accumulate(counts)])
        self._offsets: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        row = index - int(self._starts[shard])
        with open(self._paths[shard], "rb", buffering=0) as file:
            if shard not in self._offsets:
                self._offsets[shard] = self._index(file.fileno(), shard)
            start, end = self._offsets[shard][row : row + 2].tolist()
            return os.pread(file.fileno(), end - start - _HEADER - _FOOTER, start + _HEADER)

    def __getstate__(self) -> dict[str, Any]:
        def first_record(shard: int) -> None:
            with contextlib.suppress(OSError, ValueError):  # The worker that meets it says so.
                self[int(self._starts[shard])]

        with _INDEXING, concurrent.futures.ThreadPoolExecutor(32) as pool:
            unread = [i for i, count in enumerate(self._counts) if count and i not in self._offsets]
            list(pool.map(first_record, unread))
        return vars(self)

    def _index(self, descriptor: int, shard: int) -> np.ndarray:
        size, offsets = os.fstat(descriptor).st_size, [0]
        while offsets[-1] + _HEADER <= size:
            (length,) = struct.unpack("<Q", os.pread(descriptor, 8, offsets[-1]))
            offsets.append(offsets[-1] + _HEADER + length + _FOOTER)
        if offsets[-1] != size or len(offsets) - 1 != self._counts[shard]:
            raise ValueError(f"{self._paths[shard]} is cut short or damaged")
        return np.array(offsets)
