"""Records which conversations a home has trained on or held out, so that none changes sides in a later week."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch

from megatron_ext.data.corpus.split import Beginnings, Split, beginnings_of
from megatron_ext.features.checked import load_checked, save_checked
from megatron_ext.files import require_version
from megatron_ext.refresh.samples import Sample, read_calls

FORMAT_VERSION = 1


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass
class Sides(Split):
    """A split in which a conversation keeps its side, even if `share` changes or its opening becomes common."""

    trained: np.ndarray = field(default_factory=_no_hashes)
    held_out: np.ndarray = field(default_factory=_no_hashes)
    """Both arrays are sorted. They hold each of a call's hashes that may later become its key."""

    @classmethod
    def read(cls, path: Path, share: float) -> Self:
        if not path.exists():
            return cls(share)
        stored = defaultdict[str, np.ndarray](_no_hashes)
        stored.update({name: tensor.numpy().view(np.uint64) for name, tensor in load_checked(path).items()})
        require_version(int(stored["version"][0]), FORMAT_VERSION, path)
        return cls(share, set(stored["common"].tolist()), set(), stored["trained"], stored["held_out"])

    def write(self, path: Path) -> None:
        lists = {"version": [FORMAT_VERSION], "common": sorted(self.common)}
        arrays = {name: np.array(values, np.uint64) for name, values in lists.items()}
        arrays |= {"trained": self.trained, "held_out": self.held_out}
        tensors = {name: torch.from_numpy(hashes.view(np.int64)) for name, hashes in arrays.items() if len(hashes)}
        save_checked(path, tensors)

    def holds_out(self, call: Beginnings) -> bool:
        key = self.key(call)
        return not _has(self.trained, key) and (_has(self.held_out, key) or super().holds_out(call))

    def pin(self, trained: Iterable[Beginnings], held_out: Iterable[Beginnings]) -> None:
        """Pins these calls' conversations to their sides permanently."""
        self.trained, self.held_out = self._with(self.trained, trained), self._with(self.held_out, held_out)

    def _with(self, hashes: np.ndarray, calls: Iterable[Beginnings]) -> np.ndarray:
        more = (beginning for call in calls for beginning in call[self.depth(call) :])
        return np.union1d(hashes, np.fromiter(more, np.uint64))


def settle_samples(sides: Sides, folder: Path, samples: Sequence[Sample]) -> None:
    held_out = [sample for sample in samples if sample.kind == "held_out"]
    trained = [sample for sample in samples if sample.kind != "held_out"]
    sides.pin(beginnings_in(folder, trained), beginnings_in(folder, held_out))


def beginnings_in(folder: Path, samples: Sequence[Sample]) -> Iterator[Beginnings]:
    return (beginnings_of(call.conversation) for sample in samples for call in read_calls(sample.path(folder)))


def _has(hashes: np.ndarray, key: int) -> bool:
    place = hashes.searchsorted(np.uint64(key))
    return bool(place < len(hashes) and hashes[place] == np.uint64(key))
