"""Offline training's features, kept in safetensors shards."""

import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from megatron_ext.data.corpus.prefixes import Piece, Prefixes
from megatron_ext.data.corpus.shares import ALONE, Ranks
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import STORED_NAMES, Batch, Features
from megatron_ext.features.checked import CHECKSUM_CHARS, checksum, reading, require_checksum
from megatron_ext.files import DamagedFile, digest, require_version, staging
from megatron_ext.target.model import packing_limit

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_BLOCK_TOKENS = 256
"""The tokens under one checksum. Blocks let a prefix be checked without the rest of its conversation."""
_NAMING_VERSION = 1  # Part of a cache's name. It stays when the format grows, so that older caches are still found.


def bytes_per_token(taps: int, hidden_size: int, dtype: torch.dtype) -> int:
    return (taps + 1) * hidden_size * dtype.itemsize + torch.long.itemsize


def usable_prefixes(corpus: Corpus, target_config: Any) -> Prefixes:
    """Returns the corpus's shared prefixes, or none if a prefix's states depend on the row's length (LongRoPE)."""
    if corpus.lengths.max() > packing_limit(target_config):
        return Prefixes.unshared(corpus.lengths)
    return corpus.prefixes


def cached_taps(root: Path) -> list[list[int]]:
    """Returns the taps of the caches under `root`, without repeats."""
    found = set()
    for path in root.glob("*/shard-000000.safetensors"):
        with suppress(DamagedFile), reading(path), safe_open(path, "pt") as file:  # A run that reads it reports it.
            found.add((file.metadata() or {}).get("taps", "[]"))
    return [json.loads(taps) for taps in sorted(found)]


class FeatureCache:
    """The `FeatureSource` on disk.

    A prefix that several conversations share is stored once, with the conversation that owns it. A shard holds the
    tokens that some conversations own, and gets its name only when it is complete. Any rank may write any shard.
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
        prefixes: Prefixes | None = None,
        fp8: bool = False,
    ) -> None:
        """`target` is the fingerprint of its weights and config. The `prefixes` are stored once.

        `fp8` says that the target computed the states in FP8. They are stored in `dtype` all the same.
        """
        self._shaped_by = {
            "version": _NAMING_VERSION,
            "corpus": corpus.manifest.fingerprint,
            "target": target,
            "taps": list(taps),
            "dtype": str(dtype),
            "shard_tokens": shard_tokens,
        }
        if fp8:
            self._shaped_by["computed_in"] = "fp8"
        # A cache without shared prefixes may come from an earlier release, and is used as it is.
        has_whole_rows = any((root / digest(self._shaped_by)).glob("shard-*"))
        if prefixes and prefixes.shared.any() and not has_whole_rows:
            self._shaped_by["prefixes"] = corpus.manifest.prefixes_checksum
        else:
            prefixes = Prefixes.unshared(corpus.lengths)
        self.folder, self.prefixes = root / digest(self._shaped_by), prefixes
        self._tap_count, self._hidden_size, self._dtype = len(taps), hidden_size, dtype
        self._order = prefixes.order()
        owned = (corpus.lengths - prefixes.shared)[self._order]
        self._starts = np.concatenate([[0], owned.cumsum()])
        """Each conversation's first token, counted over all shards in `_order`. `_first_blocks` counts likewise."""
        self._first_blocks = np.concatenate([[0], (-(-owned // _BLOCK_TOKENS)).cumsum()])
        firsts = [0]
        while (first := firsts[-1]) < len(corpus):
            fitting = np.searchsorted(self._starts, self._starts[first] + shard_tokens, "right") - 1
            firsts.append(max(int(fitting), first + 1))
        self._firsts, self._told_of_unchecked = np.array(firsts), False

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def conversations(self, shard: int) -> list[int]:
        return self._order[self._firsts[shard] : self._firsts[shard + 1]].tolist()

    def size(self, shard: int) -> int:
        """Returns the shard's size in bytes, without its header."""
        tokens = self._starts[self._firsts[shard + 1]] - self._starts[self._firsts[shard]]
        return int(tokens) * bytes_per_token(self._tap_count, self._hidden_size, self._dtype)

    def missing(self, ranks: Ranks = ALONE) -> list[int]:
        """Returns the shards that are not on disk yet. Each of the `ranks` checks its share."""
        mine = range(ranks.rank, len(self), ranks.size)
        lacking = [shard for shard in mine if not self._is_there(shard)]
        return sorted(itertools.chain(*ranks.gather(lacking)))

    def _is_there(self, shard: int) -> bool:
        return self._path(shard).exists() and self._path(shard).stat().st_size > self.size(shard)

    def write(self, shard: int, features: Features) -> None:
        """Writes a shard. `features` covers the tokens that the shard's conversations own."""
        tensors = features.map(Tensor.cpu).as_stored()
        starts = self._starts[self._firsts[shard] : self._firsts[shard + 1] + 1]
        checksums = "".join(
            checksum(block)
            for start, stop in itertools.pairwise((starts - starts[0]).tolist())
            for block in _blocks([tensor[start:stop] for tensor in tensors.values()])
        )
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
        parts: list[tuple[Tensor, ...]] = []
        for conversation in conversations:
            *borrowed, own = map(self._read, self.prefixes.pieces(conversation))
            # A shared prefix has no supervised token, so it needs no top tokens.
            parts += [(aux_hidden_states, final, torch.zeros_like(top)) for aux_hidden_states, final, top in borrowed]
            parts.append(own)
        return Features(*map(torch.cat, zip(*parts, strict=True)))

    def _read(self, piece: Piece) -> tuple[Tensor, ...]:
        place, wanted = int(self.prefixes.entries["place"][piece.owner]), piece.stop - piece.start
        shard = int(np.searchsorted(self._firsts, place, "right")) - 1
        path, first = self._path(shard), self._firsts[shard]
        start, end = (self._starts[place : place + 2] - self._starts[first]).tolist()
        stop = min(start + _BLOCK_TOKENS * math.ceil(wanted / _BLOCK_TOKENS), end)
        with reading(path), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version, checksums = int(metadata.get("version", "")), metadata.get("checksums", "")
            require_version(version, FORMAT_VERSION, path)
            tensors = [file.get_slice(name)[start:stop] for name in STORED_NAMES]
            if version > 2:
                _check(_blocks(tensors), checksums, self._first_blocks[place] - self._first_blocks[first])
            elif version == 2:
                _check([tensors], checksums, place - first)
            elif not self._told_of_unchecked:
                logger.warning("The cache in %s is of version 1 and has no checksums, so it is unchecked.", self.folder)
                self._told_of_unchecked = True
        return tuple(tensor[:wanted] for tensor in tensors)

    def _path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:06d}.safetensors"


def _blocks(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    return zip(*(tensor.split(_BLOCK_TOKENS) for tensor in tensors), strict=True)


def _check(blocks: Iterable[Sequence[Tensor]], checksums: str, first: int) -> None:
    for number, block in enumerate(blocks, first):
        require_checksum(block, checksums[number * CHECKSUM_CHARS : (number + 1) * CHECKSUM_CHARS])
