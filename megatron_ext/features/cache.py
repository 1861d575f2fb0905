"""Offline training's features, kept in safetensors shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from megatron_ext.data.corpus import Corpus
from megatron_ext.errors import UserError, one_line
from megatron_ext.features.batch import Batch, Features
from megatron_ext.files import digest, require_version, staging

FORMAT_VERSION = 1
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
        self._starts = np.concatenate([[0], corpus.lengths.cumsum()])
        self._firsts = [0]
        while (first := self._firsts[-1]) < len(corpus):
            fitting = np.searchsorted(self._starts, self._starts[first] + shard_tokens, "right") - 1
            self._firsts.append(max(int(fitting), first + 1))

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def conversations(self, shard: int) -> range:
        return range(self._firsts[shard], self._firsts[shard + 1])

    def size(self, shard: int) -> int:
        """In bytes, without the header."""
        tokens = self._starts[self._firsts[shard + 1]] - self._starts[self._firsts[shard]]
        return int(tokens) * bytes_per_token(self._tap_count, self._hidden_size, self._dtype)

    def missing(self) -> list[int]:
        sizes = {path: path.stat().st_size for path in self.folder.glob("shard-*.safetensors")}
        return [shard for shard in range(len(self)) if sizes.get(self._path(shard), 0) <= self.size(shard)]

    def write(self, shard: int, features: Features) -> None:
        metadata = {key: str(value) for key, value in (self._shaped_by | {"version": FORMAT_VERSION}).items()}
        with staging(self._path(shard)) as staged:
            staged.write_bytes(save({name: tensor.cpu() for name, tensor in vars(features).items()}, metadata))

    def cost(self, length: int, supervised: int) -> float:
        return 0.0

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        return batch, 0.0

    def fetch(self, conversations: Sequence[int]) -> Features:
        if not conversations:  # The one token of an empty batch.
            taps, final = (
                torch.zeros(1, count * self._hidden_size, dtype=self._dtype) for count in (self._tap_count, 1)
            )
            return Features(taps, final, torch.zeros(1, dtype=torch.long))
        return Features(*(torch.cat(parts) for parts in zip(*map(self._read, conversations), strict=True)))

    def _read(self, conversation: int) -> list[torch.Tensor]:
        shard = int(np.searchsorted(self._firsts, conversation, "right")) - 1
        start, stop = (self._starts[conversation : conversation + 2] - self._starts[self._firsts[shard]]).tolist()
        try:
            with safe_open(self._path(shard), "pt") as file:
                require_version(int((file.metadata() or {}).get("version", 1)), FORMAT_VERSION, self._path(shard))
                return [file.get_slice(name)[start:stop] for name in ("taps", "final", "top")]
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self._path(shard)} is damaged ({one_line(error)}). Delete it and run again.") from error

    def _path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:06d}.safetensors"
