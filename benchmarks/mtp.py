"""An MTP head's forward and backward pass against speculators': time, gradient and memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.arena import contestant, made_up_case
from benchmarks.gauges import spread
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.gpu_report.cases import gradient_difference
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.spec import spec_of
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

DEPTHS = (1, 3)
_LAYERS = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 64}
_SMOLLM2 = {"vocab_size": 49_152, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
_TINY = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 144}
_KINDS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3_5_text", "intermediate_size": 1536},
    "64 experts": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 144, **_EXPERTS},
}


def compare_speed(config: DraftConfig, device: str, scratch: Path, peer: str, rounds: int, tiny: bool) -> None:
    """Times steps of one conversation each, about as long as the corpus's."""
    tokens = 16 if tiny else 256
    with contestant("ours") as ours, contestant(peer) as theirs:
        for title, case, depth in _cases(scratch, [tokens] * rounds, device, tiny):
            paths, field = [case / "ours.safetensors", case / "theirs.safetensors"], [ours, theirs]
            for one, path in zip(field, paths, strict=True):
                one.load(case, device, depth, config.chunk_rows, _kernels(config, device))
                one.call("gradient", indices=[0], path=path)  # This warms it up, too.
            turns = [[one.call("time", indices=[n], batching="together") for one in field] for n in range(rounds)]
            our_times, their_times = np.array(turns).T
            print(
                f"{title}, {tokens} tokens: ours takes {spread(our_times)} s, {spread(their_times / our_times)} times "
                f"as fast as {peer}. Gradients differ by {gradient_difference(*map(load_file, paths)):.1e}"
            )


def compare_memory(config: DraftConfig, device: str, scratch: Path, peer: str, tiny: bool) -> None:
    """Measures the memory of the first step of a fresh process."""
    tokens = 32 if tiny else 2048
    for title, case, depth in _cases(scratch, [tokens], device, tiny):
        peaks = []
        for name in ("ours", peer):
            with contestant(name) as one:
                one.load(case, device, depth, config.chunk_rows, _kernels(config, device))
                peaks.append(one.call("memory", indices=[0]) / 1e6)
        ours, theirs = peaks
        print(
            f"{title}, {tokens:,} tokens: ours is {ours:,.0f} MB, {ours / theirs:.2f} of the {theirs:,.0f} MB of {peer}"
        )


def _kernels(config: DraftConfig, device: str) -> str:
    return "triton" if config.kernels == "auto" and device == "cuda" else config.kernels


def _cases(scratch: Path, lengths: Sequence[int], device: str, tiny: bool) -> Iterator[tuple[str, Path, int]]:
    """Yields random Qwen3.5 heads of SmolLM2-135M's width and vocabulary."""
    torch.manual_seed(0)
    for kind, settings in _KINDS.items():
        spec = spec_of(_LAYERS | (_TINY if tiny else _SMOLLM2) | settings, "The benchmark")
        embedding, head = torch.randn(2, spec.vocab_size, spec.hidden_size, device=device) / spec.hidden_size**0.5
        draft = MtpDraft(spec, torch.arange(spec.vocab_size))
        case = made_up_case(scratch / kind, draft, EmbeddingAndHead(embedding, Head(head)), lengths, "mtp")
        yield from ((f"MTP, {kind}, K = {depth}", case, depth) for depth in DEPTHS)
