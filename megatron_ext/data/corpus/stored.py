"""Reads a tokenised corpus. The tokens stay on disk, and everything needed to plan a step is in memory."""

import functools
import itertools
import operator
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ext.data.chat.images import keyed
from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.files import FILES, INDEX_ENTRY, Manifest
from megatron_ext.data.corpus.images import IMAGES_FILE, ImageIndex
from megatron_ext.data.corpus.prefixes import PREFIX_ENTRY, PREFIXES_FILE, Prefixes
from megatron_ext.data.corpus.shares import ALONE, Ranks, carried
from megatron_ext.files import DamagedFile

_BLOCK_TOKENS = 1 << 20
_TOKENS, _MASK, _ROWS = range(3)  # These are indices into `FILES`.


class TokenCounts(NamedTuple):
    """The number of times that each token id occurs in a corpus."""

    supervised: np.ndarray
    anywhere: np.ndarray


class _Survey(NamedTuple):
    """The results of one rank's scan of its share of the corpus."""

    edges: np.ndarray
    """The positions in the corpus at which supervised spans start and stop, alternately."""
    sums: np.ndarray
    """[2, rows]: each row's number of supervised tokens, and the sum of its token ids."""
    checksums: list[int]


class Corpus:
    """The rows of a finished corpus."""

    def __init__(self, folder: Path, ranks: Ranks = ALONE) -> None:
        """Opens the corpus, with each rank checking a share of it.

        All ranks raise `DamagedFile` if the files are not as they were written.
        """
        self.folder, self.manifest = folder, Manifest.read(folder)
        for name, size in zip(FILES, self.manifest.sizes, strict=True):
            self._require((folder / name).is_file() and (folder / name).stat().st_size == size, name)
        self._index = np.fromfile(folder / "rows.bin", INDEX_ENTRY)
        is_checked = self.manifest.version > 1
        self._require(not is_checked or zlib.crc32(self._index.data) == self.manifest.checksums[_ROWS], "rows.bin")
        self.has_images = bool(self.manifest.images)
        self._require(not self.has_images or (folder / IMAGES_FILE).is_file(), IMAGES_FILE)
        self.images = ImageIndex(folder, self.manifest.images)
        self._require(zlib.crc32(self.images.entries.tobytes()) == self.manifest.images_checksum, IMAGES_FILE)
        self.lengths, self.sources = self._index["length"].astype(np.int64), self._index["source"]
        self.trained = np.flatnonzero(self.sources >= 0)
        """The rows that are not held out."""
        self.starts = np.concatenate([[0], self.lengths.cumsum()])
        self.prefixes = self._stored_prefixes() if self.manifest.shared_tokens else Prefixes.unshared(self.lengths)
        self._descriptors = [os.open(folder / name, os.O_RDONLY) for name in FILES[:2]]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)

        surveys = ranks.gather(self._survey(ranks))
        for file in (_TOKENS, _MASK):
            checksum = functools.reduce(operator.xor, (survey.checksums[file] for survey in surveys))
            self._require(not is_checked or checksum == self.manifest.checksums[file], FILES[file])
        self._edges = np.concatenate([survey.edges for survey in surveys])
        self.supervised, self._sums = np.concatenate([survey.sums for survey in surveys], axis=1)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Example:
        tokens = self._read(_TOKENS, *self.starts[index : index + 2]).view("<i4")
        self._require(tokens.sum(dtype=np.int32) == self._sums[index], "tokens.bin")
        return Example(tokens, self.mask(index), self.images.of_row(index))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def tokens_from(self, index: int, start: int) -> np.ndarray:
        return self._read(_TOKENS, self.starts[index] + start, self.starts[index + 1]).view("<i4")

    def mask(self, index: int) -> np.ndarray:
        """Returns the row's loss mask, from memory."""
        start, stop = bounds = self.starts[index : index + 2]
        first, end = self._edges.searchsorted(bounds, "right")
        mask = np.full(stop - start, first % 2, bool)
        for number, (here, there) in enumerate(itertools.pairwise([*self._edges[first:end], stop]), first + 1):
            mask[here - start : there - start] = number % 2
        return mask

    def where(self, index: int) -> str:
        """Returns the file and line that a row came from."""
        entry = self._index[index]
        return f"{self.manifest.files[entry['file']]} {entry['number']}"

    def share(self, ranks: Ranks) -> range:
        """Returns this rank's rows. Every rank's share has about the same number of tokens."""
        return range(*self.starts.searchsorted(self.starts[-1] * (ranks.rank + np.arange(2)) // ranks.size))

    def token_counts(self, vocab_size: int, ranks: Ranks = ALONE) -> TokenCounts:
        counts = np.zeros((2, vocab_size), np.int64)
        for _, tokens, mask in self.trained_blocks(self.share(ranks)):
            counts += [np.bincount(ids, minlength=vocab_size) for ids in (tokens[mask], tokens)]
        return TokenCounts(*ranks.total(counts))

    def _stored_prefixes(self) -> Prefixes:
        self._require((self.folder / PREFIXES_FILE).is_file(), PREFIXES_FILE)
        entries = np.fromfile(self.folder / PREFIXES_FILE, PREFIX_ENTRY, len(self))
        self._require(zlib.crc32(entries.data) == self.manifest.prefixes_checksum, PREFIXES_FILE)
        return Prefixes(self.lengths, entries)

    def _survey(self, ranks: Ranks) -> _Survey:
        share, edges, sums, checksums = self.share(ranks), [np.zeros(0, np.int64)], [np.zeros((2, 0), np.int32)], [0, 0]
        for starts, tokens, mask in self._blocks(share):
            checksums = [zlib.crc32(array.data, value) for array, value in zip((tokens, mask), checksums, strict=True)]
            edges.append(starts[0] + np.flatnonzero(np.diff(mask, prepend=False, append=False)))
            sums.append(np.stack([np.add.reduceat(one, starts - starts[0], dtype=np.int32) for one in (mask, tokens)]))
        following = int(self.starts[-1] - self.starts[share.stop])
        checksums = [carried(checksums[0], 4 * following), carried(checksums[1], following)]
        return _Survey(np.concatenate(edges), np.concatenate(sums, axis=1), checksums)

    def trained_blocks(self, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the same blocks as `_blocks`, but with the masks of held-out rows cleared."""
        for starts, tokens, mask in self._blocks(rows):
            block = self.starts.searchsorted(starts)
            yield starts, tokens, mask & np.repeat(self.sources[block] >= 0, self.lengths[block])

    def keyed_blocks(self, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the same blocks as `trained_blocks`, with each row's `key` in place of its tokens."""
        for starts, tokens, mask in self.trained_blocks(rows):
            first = int(self.starts.searchsorted(starts[0]))
            for row in self.images.rows_in(first, first + len(starts)):
                span = slice(*self.starts[row : row + 2] - starts[0])
                tokens[span] = keyed(tokens[span], self.images.of_row(row))
            yield starts, tokens, mask

    def _blocks(self, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields blocks of whole rows: the rows' start positions in the corpus, their tokens and their mask."""
        first = rows.start
        while first < rows.stop:
            end = min(int(self.starts.searchsorted(self.starts[first] + _BLOCK_TOKENS)), rows.stop)
            span = self.starts[first], self.starts[end]
            yield self.starts[first:end], self._read(_TOKENS, *span).view("<i4"), self._read(_MASK, *span).view(bool)
            first = end

    def _read(self, file: int, start: int, stop: int) -> np.ndarray:
        """Reads one file's bytes for a range of tokens.

        The file is not memory-mapped, because it would then count as resident memory, and would crash the process if it
        were truncated.
        """
        width = 4 if file == _TOKENS else 1
        data = np.empty(width * (stop - start), np.uint8)
        self._require(os.preadv(self._descriptors[file], [data.data], width * start) == len(data), FILES[file])
        return data

    def _require(self, is_whole: object, name: str) -> None:
        if not is_whole:
            raise DamagedFile(f"{self.folder / name} is damaged. The same command tokenises the data again.")
