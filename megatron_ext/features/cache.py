"""Offline training's features, kept in safetensors shards."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save

from megatron_ext.data.corpus.shares import ALONE, Ranks
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch, Features
from megatron_ext.features.checked import CHECKSUM_CHARS, checksum, reading, require_checksum
from megatron_ext.files import digest, require_version, staging

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_NAMES = ("taps", "final", "top")
_NAMING_VERSION = 1  # Part of a cache's name. It stays when the format grows, so that older caches are still found.


def bytes_per_token(taps: int, hidden_size: int, dtype: torch.dtype) -> int:
    return (taps + 1) * hidden_size * dtype.itemsize + torch.long.itemsize


class FeatureCache:
    """The `FeatureSource` on disk.

    A shard holds consecutive conversations, and is whole once it has its name. Any rank may write any shard.
    """

    def __init__(
        self,
        root: Path,
        corpus: Corpus,
        target: str,
        taps: Sequence[int],
        hidden_size: int,
        dtype: torch.dtype,
        shard_tokens: int,
    ) -> None:
        """`target` is the fingerprint of its weights and config."""
        self._shaped_by = {
            "version": _NAMING_VERSION,
            "corpus": corpus.manifest.fingerprint,
            "target": target,
            "taps": list(taps),
            "dtype": str(dtype),
            "shard_tokens": shard_tokens,
        }
        self.folder = root / digest(self._shaped_by)
        self._tap_count, self._hidden_size, self._dtype = len(taps), hidden_size, dtype
        self._starts = corpus.starts
        firsts = [0]
        while (first := firsts[-1]) < len(corpus):
            fitting = np.searchsorted(self._starts, self._starts[first] + shard_tokens, "right") - 1
            firsts.append(max(int(fitting), first + 1))
        self._firsts, self._told_of_unchecked = np.array(firsts), False

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def conversations(self, shard: int) -> range:
        return range(self._firsts[shard], self._firsts[shard + 1])

    def size(self, shard: int) -> int:
        """In bytes, without the header."""
        tokens = self._starts[self._firsts[shard + 1]] - self._starts[self._firsts[shard]]
        return int(tokens) * bytes_per_token(self._tap_count, self._hidden_size, self._dtype)

    def missing(self, ranks: Ranks = ALONE) -> list[int]:
        """Each of the `ranks` looks for its share."""
        mine = range(ranks.rank, len(self), ranks.size)
        lacking = [shard for shard in mine if not self._is_there(shard)]
        return sorted(itertools.chain(*ranks.gather(lacking)))

    def _is_there(self, shard: int) -> bool:
        return self._path(shard).exists() and self._path(shard).stat().st_size > self.size(shard)

    def write(self, shard: int, features: Features) -> None:
        tensors = {name: getattr(features, name).cpu() for name in _NAMES}
        spans = map(self._span, self.conversations(shard), itertools.repeat(shard))
        checksums = "".join(checksum(tensor[span] for tensor in tensors.values()) for span in spans)
        metadata = self._shaped_by | {"version": FORMAT_VERSION, "checksums": checksums}
        with staging(self._path(shard)) as staged:
            staged.write_bytes(save(tensors, {key: str(value) for key, value in metadata.items()}))

    def cost(self, length: int, supervised: int) -> float:
        return 0.0

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        return batch, 0.0

    def fetch(self, conversations: Sequence[int]) -> Features:
        if not conversations:
            return Features.of_filler(self._tap_count, self._hidden_size, self._dtype)
        return Features(*(torch.cat(parts) for parts in zip(*map(self._read, conversations), strict=True)))

    def _read(self, conversation: int) -> list[torch.Tensor]:
        shard = int(np.searchsorted(self._firsts, conversation, "right")) - 1
        path, place = self._path(shard), (conversation - self._firsts[shard]) * CHECKSUM_CHARS
        with reading(path), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata.get("version", ""))
            require_version(version, FORMAT_VERSION, path)
            tensors = [file.get_slice(name)[self._span(conversation, shard)] for name in _NAMES]
            if version > 1:
                require_checksum(tensors, metadata.get("checksums", "")[place : place + CHECKSUM_CHARS])
            elif not self._told_of_unchecked:
                logger.warning("The cache in %s is of version 1 and has no checksums, so it is unchecked.", self.folder)
                self._told_of_unchecked = True
        return tensors

    def _span(self, conversation: int, shard: int) -> slice:
        return slice(*(self._starts[conversation : conversation + 2] - self._starts[self._firsts[shard]]).tolist())

    def _path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:06d}.safetensors"
