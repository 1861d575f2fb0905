"""Launches, waits, FLOPs and bytes at 8B shapes, counted on tensors that have no data. These are not timings."""

from dataclasses import fields, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from transformers import LlamaConfig

from benchmarks import tally
from benchmarks.arena import contestant, made_up_case
from benchmarks.default_runs import META, CountedStep, count_step, resolved, train
from benchmarks.gauges import LiveBytes
from megatron_ext.block.plan import BlockBatch
from megatron_ext.block.spec import BlockSpec
from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.chain_plan import ChainBatch
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.drafting.spec import DecoderSpec
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.batch import Features
from megatron_ext.features.live import compute_features
from megatron_ext.gpu_report.workload import WORKLOADS
from megatron_ext.methods import METHODS
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from megatron_ext.target.loading import random_target

SPEC = Eagle3Spec(
    4096, 14336, 32, 8, 128, 1e-5, {"rope_type": "default", "rope_theta": 5e5}, 8192, 128_256, 32_000, [2, 16, 29]
)
LONG, SHORT, LONGEST = [4096] * 2, [500] * 16, 131_072
TINY = replace(
    SPEC, hidden_size=32, intermediate_size=64, head_dim=8, target_vocab_size=90, vocab_size=50, taps=[1, 2, 3]
)
BLOCK_SPEC = BlockSpec(
    **{field.name: getattr(SPEC, field.name) for field in fields(DecoderSpec)}, anchor_predicts=True, mask_token_id=0
)
BLOCK_SPEC = replace(
    BLOCK_SPEC, vocab_size=128_256, taps=[1, 2, 3, 4, 5], layers=5, markov_rank=256, confidence_inputs=4352
)
STEP_TOKENS = {"eagle3": 72_000, "dspark": 32_000}


class MicroBatch:
    """Conversations of these lengths, with a draft and a target to read them, all on meta tensors.

    The target ends three layers after its last tap, as it does with the default taps.
    """

    def __init__(
        self,
        lengths: list[int],
        config: DraftConfig,
        spec: Eagle3Spec | BlockSpec = SPEC,
        dtype: torch.dtype = torch.bfloat16,
        supervised: float = 0.75,
    ) -> None:
        sizes = LlamaConfig(
            vocab_size=spec.target_vocab_size,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            num_hidden_layers=spec.taps[-1] + 3,
            num_attention_heads=spec.heads,
            num_key_value_heads=spec.kv_heads,
            head_dim=spec.head_dim,
        )
        self.target = random_target(sizes, META, dtype, spec.taps, config.kernels)
        method = METHODS[config.method]()
        with META:
            draft = method.draft_type(spec, torch.arange(spec.vocab_size)).to(dtype)
        self.objective = method.objective(draft, self.target.embedding_and_head, config)
        self.main_grads = [torch.empty_like(parameter, dtype=torch.float32) for parameter in draft.parameters()]
        masks = [np.arange(length) >= max(round(length * (1 - supervised)), 1) for length in lengths]
        step = [Seeded(Example(np.zeros(len(mask), np.int32), mask), (0,)) for mask in masks]
        (planned,) = self.objective.plan([one.outline for one in step], [step])
        anchors = (
            planned.anchors
            if isinstance(planned, BlockBatch)
            else torch.cat([chunk.anchors for chunk in cast(ChainBatch, planned).chunks])
        )
        self.keys_per_token = float(planned.positions.double().mean()) + 1
        self.keys_per_anchor = float(planned.positions[anchors].double().mean()) + 1
        self.batch = planned.to(META)

    def read(self) -> Features:
        return compute_features(self.target, self.batch)

    def made_up_features(self) -> Features:
        final = self.target.embedding.new_empty(len(self.batch.tokens), self.target.embedding.shape[1])
        return Features(final.repeat(1, len(self.target.taps)), final, self.batch.tokens)

    def train(self, features: Features) -> None:
        train(self.objective, replace(self.batch, features=features))

    def target_tally(self) -> tally.Tally:
        with tally.tallied(self.keys_per_token) as counted:
            self.read()
        return counted

    def draft_tally(self) -> tally.Tally:
        features = self.made_up_features()
        with tally.tallied(self.keys_per_anchor) as counted:
            self.train(features)
        return counted

    def peak_bytes(self) -> int:
        """The peak bytes of the tensors that the target's pass and the draft's make."""
        with tally.tallied(0), LiveBytes() as live:
            self.train(self.read())
        return live.peak

    def resident_bytes(self) -> int:
        """The bytes on one GPU, unsharded: the weights, the teacher's head, and the draft's four fp32 copies."""
        heads = self.objective.draft.heads()
        weights = [
            *self.target.model.parameters(),
            *self.objective.parameters(),
            *(heads.parameters() if heads else []),
        ]
        return sum(tensor.nbytes for tensor in weights + 4 * self.main_grads)


def count(scratch: Path, peer: str, tiny: bool) -> None:
    workload, shape = (WORKLOADS["cpu"], "tiny") if tiny else (WORKLOADS["cuda"], "Qwen3-8B")
    print(
        f"One step at {shape} shapes, with the settings that the rules give a long run on an H100, and without the "
        f"optimizer. {tally.GOING_ON:.0%} of the chains go on at each depth.\n"
        f"These are counts and estimates, not timings. The estimates take an H100 at {tally.PRODUCT_FLOPS / 1e12:.0f} "
        f"TFLOP/s for products, {tally.FP8_FLOPS / 1e12:.0f} in FP8, {tally.FLASH_FLOPS / 1e12:.0f} for our attention, "
        f"{tally.BYTES_PER_S / 1e12:.0f} TB/s, and {tally.LAUNCH_S * 1e6:.0f} microseconds a launch "
        f"({tally.TARGET_LAUNCH_S * 1e6:.0f} in the target's pass)."
    )
    for method, tokens in STEP_TOKENS.items():
        config, spec = resolved(workload, method, scratch / "default-runs")
        _print_step(count_step(workload, config, spec, 40 if tiny else tokens))
    spec, paper = TINY if tiny else SPEC, DraftConfig(depth=2 if tiny else None, chain_top_k=None)
    print(f"\nAt {'tiny' if tiny else 'Llama-3.1-8B'} shapes, with no chain ended early, which needs the most memory.")
    for kernels in ("triton", "torch"):
        print(f"One conversation with draft.kernels={kernels}, the target's pass included, in counted GB at the peak:")
        for length in [40] if tiny else [LONGEST // 4, LONGEST // 2, LONGEST]:
            work = MicroBatch([length], replace(paper, kernels=kernels), spec)
            peak, resident = work.peak_bytes() / 1e9, work.resident_bytes() / 1e9
            print(f"  {length:7,} tokens: {peak:4.1f}, and {peak + resident:.1f} with all weights and Adam's state")
    _count_beside_peer(scratch, peer, spec, paper, 40 if tiny else LONG[0])


def _print_step(step: CountedStep) -> None:
    keys = ["target.fp8", "train.micro_batch_tokens", "draft.chunk_rows", "draft.depth", "draft.chain_top_k"]
    print(f"\n{step.config.draft.method}, {step.tokens:,} tokens in {len(step.drafts)} micro-batches")
    print(f"  {' '.join(f'{key}={step.config.get(key)}' for key in keys)}")
    print(f"  {'':8}{'launches':>10}{'waits':>7}{'product TFLOP':>15}{'other GB':>10}{'estimated ms':>14}")
    for name, parts in {"Target": step.targets, "Draft": step.drafts, "Both": step.targets + step.drafts}.items():
        print(
            f"  {name:8}{sum(part.launches.total() for part in parts):10,}{sum(part.waits for part in parts):7}"
            f"{sum(part.product_flops for part in parts) / 1e12:15.1f}"
            f"{sum(part.other_bytes for part in parts) / 1e9:10.1f}{sum(part.seconds for part in parts) * 1e3:14.0f}"
        )


def _count_beside_peer(scratch: Path, peer: str, spec: Eagle3Spec, config: DraftConfig, tokens: int) -> None:
    table = torch.zeros(spec.target_vocab_size, spec.hidden_size, dtype=torch.bfloat16)
    draft, frozen = Eagle3Draft(spec, torch.arange(spec.vocab_size)), EmbeddingAndHead(table, Head(table))
    case = made_up_case(scratch / "counts", draft, frozen, [tokens])
    print(f"\nThe draft's step on the torch path beside a peer's, counted for {tokens:,} tokens:")
    for name in dict.fromkeys(["ours", peer]):
        with contestant(name) as one:
            one.load(case, "meta", config.guesses, config.chunk_rows)
            flops, peak = one.call("count", indices=[0])
        print(f"  {name}: {flops / 1e12:.1f} TFLOP, {peak / 1e9:.1f} GB at the peak")
