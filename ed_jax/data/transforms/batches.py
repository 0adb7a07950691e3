"""Which examples form each batch. A batch is a pure function of the seed and the step.

So a run resumes from its step alone, on any number of hosts, devices and workers.
"""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.transforms.images import ImagePipeline

HostBatch = dict[str, np.ndarray]


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size).astype(np.int32)


def shuffled_indices(seed: int, positions: np.ndarray, size: int) -> np.ndarray:
    """The examples at these positions of an endless stream, shuffled anew for each epoch."""
    epochs, offsets = np.divmod(positions, size)
    indices = np.empty(len(positions), np.int32)
    for epoch in np.unique(epochs).tolist():
        within = epochs == epoch
        indices[within] = _epoch_order(seed, epoch, size)[offsets[within]]
    return indices


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """One host's rows of each batch.

    Attributes:
      batch_size: over all hosts.
      rows: which rows of each batch this host reads.
      threads: how many examples to read at once.
    """

    source: Source
    pipeline: ImagePipeline
    batch_size: int
    rows: np.ndarray
    threads: int = 1

    def needs_host_work(self, train: bool) -> bool:
        """Whether examples must be read one by one, and not sliced from an array."""
        source = self.source
        return not isinstance(source, ArraySource) or self.pipeline.changes(
            source.inputs.shape[1:], train
        )

    def count(self) -> int:
        """The batches in one pass."""
        return math.ceil(len(self.source) / self.batch_size)

    def positions(self, number: int) -> np.ndarray:
        """Where this host's rows of a batch lie in the stream of examples."""
        return number * self.batch_size + self.rows.astype(np.int64)

    def for_training(self, seed: int, step: int) -> HostBatch:
        """Shuffled and augmented `inputs`, and their `labels`."""
        positions = self.positions(step)
        indices = shuffled_indices(seed, positions, len(self.source))
        return self._read(indices, lambda i: np.random.default_rng([seed, positions[i]]), True)

    def for_evaluation(self, number: int) -> HostBatch:
        """Examples in order. The last batch is padded, and `mask` marks the real rows."""
        positions = self.positions(number)
        indices, rows = np.unique(np.minimum(positions, len(self.source) - 1), return_inverse=True)
        batch = self._read(indices, lambda i: None, False)
        if len(indices) < len(rows):
            batch = {name: x[rows] for name, x in batch.items()}
        return batch | {"mask": positions < len(self.source)}

    def _read(
        self, indices: np.ndarray, rng: Callable[[int], np.random.Generator | None], train: bool
    ) -> HostBatch:
        if isinstance(self.source, ArraySource) and not self.needs_host_work(train):
            return {"inputs": self.source.inputs[indices], "labels": self.source.labels[indices]}

        def read(row: int) -> tuple[np.ndarray, int]:
            return self.pipeline.read(self.source, int(indices[row]), rng(row))

        if self.threads > 1:
            with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
                examples = list(pool.map(read, range(len(indices))))
        else:
            examples = [read(row) for row in range(len(indices))]
        inputs, labels = zip(*examples, strict=True)
        dtype = np.float32 if np.asarray(labels[0]).dtype.kind == "f" else np.int32
        return {"inputs": np.stack(inputs), "labels": np.array(labels, dtype)}


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """The batches of some steps, each cut into `count` pieces that are numbered through."""

    whole: Batches
    seed: int
    steps: range
    count: int

    def read(self, number: int) -> HostBatch:
        index, piece = divmod(number, self.count)
        rows = np.array_split(self.whole.rows, self.count)[piece]
        return dataclasses.replace(self.whole, rows=rows).for_training(self.seed, self.steps[index])

    def join(self, stream: Iterator[HostBatch]) -> HostBatch:
        """The next batch. Each piece is copied as it comes, which frees its shared memory."""
        batch: HostBatch = {}
        for rows in np.array_split(np.arange(len(self.whole.rows)), self.count):
            for name, x in next(stream).items():
                if name not in batch:
                    batch[name] = np.empty((len(self.whole.rows), *x.shape[1:]), x.dtype)
                batch[name][rows[0] : rows[-1] + 1] = x
        return batch


@dataclasses.dataclass(frozen=True)
class Unaugmented:
    """A source's inputs as they are evaluated, one at a time."""

    source: Source
    pipeline: ImagePipeline

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.pipeline.read(self.source, index)[0]


def example_input(splits: Sequence[Source], pipeline: ImagePipeline) -> np.ndarray:
    """One input as the model's preprocessing gets it, which all others resemble."""
    if not pipeline.size and any(isinstance(source[0][0], bytes) for source in splits):
        raise InputError("Image files need a common size; set data.image_size, for example to 32.")
    return pipeline.read(splits[0], 0)[0]
