"""The target's features: computed live, or kept in safetensors shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from megatron_ext.data.corpus import Corpus
from megatron_ext.eagle3.batch import Batch, Features
from megatron_ext.errors import UserError, one_line
from megatron_ext.files import digest, staging
from megatron_ext.target.model import Target

FORMAT_VERSION = 1


def compute_features(target: Target, batch: Batch) -> Features:
    states = target.read(batch.tokens, batch.lengths)
    top = torch.zeros_like(batch.tokens)
    top[batch.supervised] = target.head.top_tokens(states.final[batch.supervised])
    return Features(states.taps, states.final, top)


def agreement(batch: Batch, top: torch.Tensor) -> tuple[int, int]:
    """How many answer tokens the target would have chosen itself, and out of how many."""
    inner = batch.supervised[:-1][batch.supervised.diff() == 1]
    return int((top[inner] == batch.tokens[inner + 1]).sum()), len(inner)


def bytes_per_token(hidden_size: int, dtype: torch.dtype) -> int:
    return 4 * hidden_size * dtype.itemsize + torch.long.itemsize


class FeatureCache:
    """A shard holds consecutive conversations, and is whole once it has its name. Any rank may write any shard."""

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
            "version": FORMAT_VERSION,
            "corpus": corpus.manifest.fingerprint,
            "target": target,
            "taps": list(taps),
            "dtype": str(dtype),
            "shard_tokens": shard_tokens,
        }
        self.folder = root / digest(self._shaped_by)
        self._hidden_size, self._dtype = hidden_size, dtype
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
        return int(tokens) * bytes_per_token(self._hidden_size, self._dtype)

    def missing(self) -> list[int]:
        sizes = {path: path.stat().st_size for path in self.folder.glob("shard-*.safetensors")}
        return [shard for shard in range(len(self)) if sizes.get(self._path(shard), 0) <= self.size(shard)]

    def write(self, shard: int, features: Features) -> None:
        metadata = {key: str(value) for key, value in self._shaped_by.items()}
        with staging(self._path(shard)) as staged:
            staged.write_bytes(save({name: tensor.cpu() for name, tensor in vars(features).items()}, metadata))

    def read(self, conversations: Sequence[int]) -> Features:
        if not conversations:  # The one token of an empty batch.
            taps, final = (torch.zeros(1, count * self._hidden_size, dtype=self._dtype) for count in (3, 1))
            return Features(taps, final, torch.zeros(1, dtype=torch.long))
        return Features(*(torch.cat(parts) for parts in zip(*map(self._read, conversations), strict=True)))

    def _read(self, conversation: int) -> list[torch.Tensor]:
        shard = int(np.searchsorted(self._firsts, conversation, "right")) - 1
        start, stop = (self._starts[conversation : conversation + 2] - self._starts[self._firsts[shard]]).tolist()
        try:
            with safe_open(self._path(shard), "pt") as file:
                return [file.get_slice(name)[start:stop] for name in ("taps", "final", "top")]
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self._path(shard)} is damaged ({one_line(error)}). Delete it and run again.") from error

    def _path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:06d}.safetensors"
