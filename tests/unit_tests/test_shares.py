"""What one rank reads, among 256 simulated ranks: threads, each of whose reads the kernel counts."""

import re
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.files import CorpusWriter
from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.shares import carried
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.drafting.task import DraftingTask
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.files import DamagedFile, file_digest
from megatron_ext.generation.dialogue import Dialogue
from megatron_ext.generation.spool import Spool
from megatron_ext.training.checkpoint import Checkpoints
from megatron_ext.training.feed import feed
from tests.support.drafts import random_draft, random_embedding_and_head
from tests.support.paper import paper_config

RANKS = 256


def counting_reads(work):
    """Its result, and the bytes that this thread read for it."""

    def so_far():
        return int(re.findall(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[0])

    before = so_far()
    return work(), so_far() - before


def on_simulated_ranks(size, work):
    """Each rank's result, and the most that any read."""
    barrier, values = threading.Barrier(size, timeout=300), [None] * size

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        ranks = SimpleNamespace(rank=rank, size=size, gather=gather, total=lambda counts: sum(gather(counts)))
        return counting_reads(lambda: work(ranks))

    with ThreadPoolExecutor(size) as pool:
        results, reads = zip(*pool.map(run, range(size)), strict=True)
    return results, max(reads)


def write_corpus(folder, count, longest, seed=0):
    random, examples = np.random.default_rng(seed), []
    with closing(CorpusWriter(folder)) as writer:
        for number, length in enumerate(random.integers(1, longest, count)):
            mask = (random.random(length) < 5 / longest).cumsum() % 2 == random.integers(2)
            examples.append(Example(random.integers(7, size=length), mask))
            writer.append(examples[-1], 0, f"made-up {number}")
        writer.finish()
    return examples


def test_a_files_checksum_follows_from_its_parts():
    data = np.random.default_rng(0).bytes(70_001)
    for cut in (0, 1, 4096, 70_001):
        assert carried(zlib.crc32(data[:cut]), len(data) - cut) ^ zlib.crc32(data[cut:]) == zlib.crc32(data)


@pytest.mark.parametrize("seed", range(6))
def test_any_number_of_ranks_finds_the_same_corpus_and_the_same_damage(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.data.corpus.stored._BLOCK_TOKENS", 30)
    examples, size = write_corpus(tmp_path, [3, 40][seed % 2], 12, seed), [1, 2, 7][seed % 3]
    for corpus in on_simulated_ranks(size, lambda ranks: Corpus(tmp_path, ranks))[0]:
        for found, example, count in zip(corpus, examples, corpus.supervised, strict=True):
            assert (found.tokens.tolist(), found.mask.tolist()) == (example.tokens.tolist(), example.mask.tolist())
            assert count == example.mask.sum()
    with (tmp_path / "tokens.bin").open("r+b") as tokens:
        tokens.write(b"\x09")
    with pytest.raises(DamagedFile, match=r"tokens\.bin is damaged"):
        corpus[0]

    def is_refused(ranks):
        with pytest.raises(DamagedFile, match=r"tokens\.bin is damaged"):
            Corpus(tmp_path, ranks)

    on_simulated_ranks(size, is_refused)


def test_of_256_simulated_ranks_each_reads_its_share_of_the_corpus_at_the_start_and_in_a_step(tmp_path):
    examples = write_corpus(tmp_path, 2048, 4000)
    index, tokens = (tmp_path / "rows.bin").stat().st_size, sum(len(example.tokens) for example in examples)

    def start(ranks):
        corpus = Corpus(tmp_path, ranks)
        return corpus.token_counts(7, ranks).supervised, corpus if ranks.rank == 0 else None

    results, most = on_simulated_ranks(RANKS, start)
    counts, corpus = results[0]
    assert counts.tolist() == np.bincount(np.concatenate([one.tokens[one.mask] for one in examples])).tolist()
    assert most < index + 2 * 5 * 1.5 * tokens / RANKS  # Once to check it, and once to count.

    features = SimpleNamespace(cost=lambda *_: 0.0, fetch=lambda _: None)
    objective = Eagle3Objective(random_draft(), random_embedding_and_head(), paper_config(depth=2))
    task, step = DraftingTask(objective, corpus, features, torch.device("cpu"), 0), Order(corpus.sources, [1], 1024, 0)
    stream = feed([step.global_batch(1)], task, corpus.lengths, 8192, SimpleNamespace(rank=77, size=RANKS))
    batches, read = counting_reads(lambda: list(stream))
    mine = sum(corpus.lengths[batch.conversations].sum() for batch in batches)
    assert 4 * mine <= read < 4 * mine + 1000


def test_of_256_simulated_ranks_each_checks_one_file_of_a_checkpoint(tmp_path):
    checkpoints, files, size = Checkpoints(tmp_path), {}, 100_000
    checkpoints.staged(1).mkdir()
    for rank in range(RANKS):
        (path := checkpoints.staged(1) / f"rank-{rank:05d}.safetensors").write_bytes(bytes([rank]) * size)
        files[path.name] = {"sha256": file_digest(path), "slices": {}}
    (checkpoints.complete(1, files, {"score": None}) / "rank-00200.safetensors").write_bytes(bytes(size))
    damages, most = on_simulated_ranks(RANKS, lambda ranks: checkpoints.all()[0].damage(ranks.rank, ranks.size))
    assert [rank for rank, damage in enumerate(damages) if damage] == [200]
    assert most < 2 * size


def test_of_256_simulated_ranks_each_reads_only_its_own_prompts_and_none_reads_them_again(tmp_path):
    def read():
        return (Dialogue(n, 0, Conversation([{"role": "user", "content": f"{n} " * 2000}])) for n in range(1024))

    def own_prompts(ranks):
        spool = Spool.of(tmp_path, "key", lambda: pytest.fail("They were read again."))
        return [
            int(one.messages[0]["content"].split()[0]) for one in spool.dialogues(range(ranks.rank, 1024, RANKS), 0)
        ]

    size = (Spool.of(tmp_path, "key", read).folder / "lines").stat().st_size
    found, most = on_simulated_ranks(RANKS, own_prompts)
    assert list(found) == [list(range(rank, 1024, RANKS)) for rank in range(RANKS)]
    assert most < 4 * size / RANKS
