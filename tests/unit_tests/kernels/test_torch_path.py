import numpy as np
import pytest
import torch

from megatron_ext.kernels.spans import Segment, Spans
from megatron_ext.kernels.torch_attention import attend
from tests.support.kernels import assert_attends_densely, random_attention_case

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(24))
def test_ragged_spans_and_own_keys_match_dense_attention(seed):
    assert_attends_densely(attend, CPU, **random_attention_case(seed))


def test_a_window_that_hides_whole_tiles_of_a_segment():
    assert_attends_densely(attend, CPU, [1500], 300, heads=(1, 1), dim=8, window=100)


def test_segments_end_with_conversations_and_have_bounded_length():
    segments = Spans.causal([3, 600], CPU, window=50).segments
    assert segments == [Segment(3, 0, 3), Segment(200, 3, 203), Segment(200, 154, 403), Segment(200, 354, 603)]


@pytest.mark.parametrize(("first", "last"), [([0, 0], [2, 1]), ([0, 2], [1, 1])])
def test_spans_that_fall_or_are_empty_are_refused(first, last):
    with pytest.raises(ValueError, match="Each span must hold a key"):
        Spans.of(np.array(first), np.array(last), CPU)
