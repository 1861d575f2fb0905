from dataclasses import replace

import numpy as np
import torch

from megatron_ext.drafting.new_vocabulary import follow_counts, weights_for
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.target.embedding_and_head import Head
from tests.support.drafts import SPEC


def test_a_tie_goes_to_the_token_that_the_draft_has():
    assert follow_counts(torch.tensor([0, 3, 4]), np.array([0, 2, 1, 1, 0, 0]), 4).tolist() == [0, 1, 2, 3]
    assert follow_counts(torch.tensor([0, 3, 4]), np.array([0, 2, 1, 1, 0, 0]), 2).tolist() == [1, 3]


def test_a_new_row_is_in_the_space_that_the_head_has_learned():
    spec = replace(SPEC, target_vocab_size=1000, vocab_size=600)
    head, turned = Head(torch.randn(1000, spec.hidden_size)), torch.randn(spec.hidden_size, spec.hidden_size)
    draft, vocabulary = Eagle3Draft(spec, torch.arange(600)), torch.arange(300, 900)
    draft.lm_head.weight.data = head.weight[:600] @ turned
    rows, expected = weights_for(draft, spec, vocabulary, head)["lm_head.weight"], head.weight[vocabulary] @ turned
    assert rows[:300].equal(draft.lm_head.weight[300:])
    assert (rows[300:] - expected[300:]).norm() < 0.02 * expected[300:].norm()
