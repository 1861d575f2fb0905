import math
from collections import Counter

import numpy as np
import pytest

from megatron_ext.data.corpus.order import Order, balance_ranks, micro_batches


def epoch_of(order, epoch):
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    return [order.global_batch(step).conversations for step in steps]


@pytest.mark.parametrize(("count", "batch"), [(12, 4), (13, 4), (3, 8), (1, 1), (1, 5), (7, 1)])
def test_every_conversation_is_in_one_step_of_each_epoch(count, batch):
    order = Order(np.zeros(count, int), [1], batch, seed=0)
    assert order.steps_per_epoch == math.ceil(count / batch)
    for epoch in range(2):
        global_batches = epoch_of(order, epoch)
        assert sorted(index for global_batch in global_batches for index in global_batch) == list(range(count))
        assert all(len(global_batch) == batch for global_batch in global_batches[:-1])


def test_a_window_depends_on_the_seed_and_the_step_alone():
    walked, fresh, other = (Order(np.zeros(50, int), [1], 4, seed) for seed in (0, 0, 1))
    assert epoch_of(walked, 0) != epoch_of(walked, 1)
    assert walked.global_batch(3) == fresh.global_batch(3) != other.global_batch(3)


def test_weights_repeat_or_sample_a_source():
    order = Order(np.repeat([0, 1], 10), [2.5, 0.3], 4, seed=0)
    seen = Counter(index for global_batch in epoch_of(order, 0) for index in global_batch)
    assert sorted(seen[index] for index in range(10)) == [2] * 5 + [3] * 5
    assert sorted(seen[index] for index in range(10, 20)) == [0] * 7 + [1] * 3


@pytest.mark.parametrize("seed", range(30))
def test_ranks_get_balanced_hands_in_equally_many_packs(seed):
    random = np.random.default_rng(seed)
    lengths, ranks = random.integers(1, 120, random.integers(1, 40)), random.integers(1, 7)
    shares = balance_ranks(range(len(lengths)), lambda index: lengths[index], ranks)
    loads = [lengths[share].sum() for share in shares]
    assert max(loads) - min(loads) <= lengths.max()
    packed = micro_batches(shares, lengths, 100)
    packs = [pack for own in packed for pack in own]
    assert len({len(own) for own in packed}) == 1
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert all(lengths[pack].sum() <= 100 or len(pack) == 1 for pack in packs)
