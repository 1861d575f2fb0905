"""FLOPs and peak bytes at Llama-3.1-8B shapes, counted on tensors that have no data. These are not timings."""

from pathlib import Path

import torch

from benchmarks.arena import PEERS, contestant, made_up_case
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

SPEC = Eagle3Spec(
    4096, 14336, 32, 8, 128, 1e-5, {"rope_type": "default", "rope_theta": 5e5}, 8192, 128_256, 32_000, [2, 16, 29]
)


def count(scratch: Path) -> None:
    table = torch.zeros(SPEC.target_vocab_size, SPEC.hidden_size, dtype=torch.bfloat16)
    case = made_up_case(
        scratch / "counts",
        Eagle3Draft(SPEC, torch.arange(SPEC.vocab_size)),
        EmbeddingAndHead(table, Head(table)),
        [4096],
    )
    print("Counts at Llama-3.1-8B shapes (4,096 tokens, 3,072 supervised, K = 7, bf16):")
    for name in ("ours", PEERS[0]):
        with contestant(name) as one:
            one.load(case, "meta", 7, DraftConfig().chunk_rows)
            flops, peak = one.call("count", indices=[0])
        print(f"  {name}: {flops / 1e12:.1f} TFLOP, {peak / 1e9:.1f} GB at the peak")
