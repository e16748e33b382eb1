"""Puts pairs into batches: their order, and the loaders whose workers read them."""

import gc
import math
import os
import signal
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch.utils.data import DataLoader, Dataset, Sampler

from tbps.datasets.words import words_with_letters
from tbps.utils import STOP_SIGNALS, UserError, distributed
from tbps.utils.seeds import derive

MANY_PAIRS = 2_000_000  # past this number, the identities of a batch are drawn by arrays alone
MOST_WORKERS = 16
MOST_COMPARED_PAIRS = 250_000  # for `HardNegatives`, which needs about 1 GB for so many
WORD_COLUMNS = 2**16  # that the words and the pairs of words are hashed to
CANDIDATES = 256  # who are drawn for a batch's hard negatives, so that those get no harder as the data grows


class HardNegatives:
    """Finds `count` people who are described like a given one. In one batch, they teach the finer differences.

    Each identity has a unit TF-IDF vector of the words, and the pairs of words, in its captions.
    """

    def __init__(self, captions: Iterable[str], labels: np.ndarray, count: int) -> None:
        phrases = ({"", *words, *map(" ".join, pairwise(words))} for words in map(words_with_letters, captions))
        columns = [np.array([zlib.crc32(one.encode()) % WORD_COLUMNS for one in own], np.int32) for own in phrases]
        rows = np.repeat(labels, [len(found) for found in columns])
        counts = csr_array((np.ones(len(rows), np.float32), (rows, np.concatenate(columns))))
        weighted = counts * np.log(counts.shape[0] / (counts > 0).sum(0).clip(min=1))
        self.vectors = csr_array(weighted / np.sqrt((weighted**2).sum(1)).clip(min=1e-6)[:, None])
        self.count = count

    def draw(self, identities: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
        """Gives `size` places in `identities`: random ones, each followed by those of its hard negatives."""
        left = generator.choice(len(identities), min(len(identities), size + CANDIDATES), replace=False)
        for start in range(0, size, self.count + 1):
            vectors = self.vectors[identities[left[start:]]]
            similarity = vectors[1:] @ vectors[[0]].toarray()[0]
            nearest = start + 1 + np.argsort(-similarity, kind="stable")[: self.count]
            left = np.concatenate([left[: start + 1], left[nearest], np.delete(left, nearest)[start + 1 :]])
        return left[:size]


@dataclass(eq=False)
class EpochSampler(Sampler[list[tuple[int, int]]]):
    """Yields this process's share of each batch, as (pair, seed of its augmentation).

    The order depends on the seed and the epoch alone. With `pairs_per_identity`, a batch holds that many pairs of each
    of its identities. If it is `balanced`, every identity comes equally often, however many pairs it has.
    With `most_batches`, an epoch ends early, and each one draws other pairs. With `hard_negatives`, each
    drawn identity brings similar ones into its batch.
    """

    labels: np.ndarray
    batch_size: int
    seed: int
    pairs_per_identity: int = 0
    balanced: bool = False
    most_batches: int = 0
    hard_negatives: HardNegatives | None = None

    def __post_init__(self) -> None:
        size = f"--batch_size {self.batch_size}"
        if self.pairs_per_identity:
            needed = self.batch_size // self.pairs_per_identity
            if (identities := np.count_nonzero(np.bincount(self.labels))) < needed:
                raise UserError(f"{size} needs {needed} identities, but the training split has {identities}. Lower it.")
        elif self.batch_size > len(self.labels):
            raise UserError(f"{size} is larger than the training split's {len(self.labels)} pairs. Lower it.")
        if self.batch_size % distributed.world_size():
            raise UserError(f"{size} is shared by {distributed.world_size()} processes. Make it a multiple.")
        self._identities = self.labels
        self.set_epoch(0)

    def regroup(self, groups: np.ndarray) -> None:
        """Makes the identities that have the same entry in `groups` count as one, from the next `set_epoch` on."""
        self.labels = groups[self._identities]

    def set_epoch(self, epoch: int, first_batch: int = 0, *, feature_pass: bool = False) -> None:
        """Draws the batches of this epoch, and skips those before `first_batch`.

        A `feature_pass` gets a plain shuffle that holds every pair: the last batch is filled up with the first pairs.
        """
        self._epoch_seed = derive(self.seed, "survey" if feature_pass else "epoch", epoch)
        self._first_batch = first_batch
        generator = np.random.default_rng(self._epoch_seed)
        if feature_pass or not (self.balanced or self.pairs_per_identity):
            count = (math.ceil if feature_pass else math.floor)(len(self.labels) / self.batch_size)
            self.batches = np.resize(generator.permutation(len(self.labels)), (count, self.batch_size))
        elif self.balanced:
            self.batches = self._balanced_batches(generator)
        elif len(self.labels) <= MANY_PAIRS:
            self.batches = self._identity_batches(generator)
        else:
            self.batches = self._shuffled_groups(generator)
        if self.most_batches and not feature_pass:
            self.batches = self.batches[: self.most_batches]

    def _shuffle_within_identities(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives the pairs sorted by identity and shuffled within each, where each identity starts, and its size."""
        order = generator.permutation(len(self.labels))
        sizes = np.bincount(self.labels)
        return order[np.argsort(self.labels[order], kind="stable")], np.cumsum(sizes) - sizes, sizes

    def _balanced_batches(self, generator: np.random.Generator) -> np.ndarray:
        """Draws rounds through all identities. Each goes through its own pairs, and starts again at their end."""
        size = self.pairs_per_identity
        order, starts, sizes = self._shuffle_within_identities(generator)
        identities = np.flatnonzero(sizes)
        count = max(1, len(self.labels) // self.batch_size)
        batches_a_round = len(identities) * size // self.batch_size  # the few identities left over sit this round out
        rounds = []
        for number in range(math.ceil(count / batches_a_round)):
            owners = generator.permutation(identities)[: batches_a_round * self.batch_size // size, None]
            places = (number * size + np.arange(size)) % sizes[owners]
            rounds.append(order[starts[owners] + places])
        return np.concatenate(rounds).reshape(-1, self.batch_size)[:count]

    def _identity_batches(self, generator: np.random.Generator) -> np.ndarray:
        """Cuts each identity's pairs into groups, and fills each batch with groups of different identities."""
        size = self.pairs_per_identity
        order = np.argsort(self.labels, kind="stable")
        groups = []  # for each identity, its groups that are left
        for pairs in np.split(order, np.flatnonzero(np.diff(self.labels[order])) + 1):
            drawn = generator.choice(pairs, size) if len(pairs) < size else generator.permutation(pairs)
            groups.append(list(drawn[: len(drawn) // size * size].reshape(-1, size)))
        owners = self._identities[[of_identity[0][0] for of_identity in groups]]
        batches = []
        while len(groups) >= (needed := self.batch_size // size):
            if self.hard_negatives:
                chosen = self.hard_negatives.draw(owners[: len(groups)], needed, generator)
            else:
                chosen = generator.choice(len(groups), needed, replace=False)
            batches.append(np.concatenate([groups[identity].pop() for identity in chosen]))
            for identity in sorted(chosen, reverse=True):
                if not groups[identity]:
                    groups[identity] = groups[-1]
                    owners[identity] = owners[len(groups) - 1]
                    groups.pop()
        return np.stack(batches)

    def _shuffled_groups(self, generator: np.random.Generator) -> np.ndarray:
        """Shuffles all such groups at once. An identity may come twice in a batch, which among millions is rare."""
        size = self.pairs_per_identity
        order, starts, sizes = self._shuffle_within_identities(generator)
        counts = np.where(sizes > 0, np.maximum(sizes // size, 1), 0)  # of each identity's groups
        owners = np.repeat(np.arange(len(sizes)), counts)
        drawn = generator.permutation(len(owners))[: len(owners) - len(owners) % (self.batch_size // size)]
        owners = owners[drawn, None]
        places = (drawn[:, None] - (np.cumsum(counts) - counts)[owners]) * size + np.arange(size)
        return order[starts[owners] + places % sizes[owners]].reshape(-1, self.batch_size)

    def __len__(self) -> int:
        return len(self.batches) - self._first_batch

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        share = self.batch_size // distributed.world_size()
        places = range(distributed.rank() * share, (distributed.rank() + 1) * share)
        for number in range(self._first_batch, len(self.batches)):
            yield [(int(self.batches[number, place]), derive(self._epoch_seed, number, place)) for place in places]


def start_worker(_: int) -> None:
    """Sets up a worker of a training run's loader. Only `stop_workers` can end a persistent one after that."""
    # Ctrl-C and clusters signal every process, but the run needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # collecting the parent's objects would copy their pages


def default_workers() -> int:
    """Shares out the job's cores among its processes on this machine, and keeps one for each of those."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    return max(1, min(MOST_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def make_loader(
    dataset: Dataset, num_workers: int, *, device: torch.device | None = None, persistent: bool = False, **options: Any
) -> DataLoader:
    """Makes a loader that feeds `device`. A `persistent` one keeps its workers until `stop_workers` is called."""
    kind = device.type if device else "cuda" if torch.cuda.is_available() else "cpu"
    if num_workers < 0:  # on a CPU, workers would only take cores from the network
        num_workers = 0 if kind == "cpu" else default_workers()
    return DataLoader(
        dataset,
        num_workers=num_workers,
        pin_memory=kind == "cuda",
        prefetch_factor=4 if num_workers else None,
        persistent_workers=persistent and num_workers > 0,
        **options,
    )


def stop_workers(loader: DataLoader) -> None:
    """Ends a persistent loader's workers. At exit Python would send them SIGTERM, which they ignore, and wait."""
    iterator: Any = loader._iterator  # PyTorch has no public way, so a test watches these two private names
    if iterator is not None:
        iterator._shutdown_workers()
        loader._iterator = None
