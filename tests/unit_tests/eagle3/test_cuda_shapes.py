"""The CUDA kernels' branch, on tensors that have shapes but no data."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.drafts import batch_of, random_conversation, random_draft, random_embedding_and_head


def test_the_exact_step_runs_without_reading_any_value_from_the_device():
    frozen, config = random_embedding_and_head(), DraftConfig(depth=3, chunk_rows=50)
    batch = batch_of([random_conversation(length) for length in (45, 7)], frozen, config).to(torch.device("meta"))
    frozen = EmbeddingAndHead(
        frozen.embedding.to("meta", torch.bfloat16), Head(frozen.head.weight.to("meta", torch.bfloat16))
    )
    objective = Eagle3Objective(random_draft(), frozen, config).to("meta", torch.bfloat16)
    with FlopCounterMode(display=False) as counter:
        objective(batch).loss.backward()
    assert torch.ops.aten._scaled_dot_product_efficient_attention_backward in counter.get_flop_counts()["Global"]
    assert all(parameter.grad.shape == parameter.shape for parameter in objective.parameters())
