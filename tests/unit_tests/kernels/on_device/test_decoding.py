"""The decoding step's kernel against dense attention, and a replayed step against the plain pass."""

import numpy as np
import pytest
import torch

from megatron_ext.kernels import torch_paged_attention
from megatron_ext.kernels.paged_attention import PAGE, attend_paged
from megatron_ext.kernels.torch_paged_attention import attend_by_page, plan_pages
from megatron_ext.target.decoding import Capacity, Request, Sampling, Scheduler, graphs
from megatron_ext.target.decoding.paged import PagedRunner
from tests.support.drafts import relative_error
from tests.support.graphs import RecordedGraphs
from tests.support.kernels import assert_close, dense_attention, visible_keys
from tests.support.targets import LINEAR_ATTENTION, load_target, save_target


@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "soft_cap", "has_sinks"),
    [(torch.float32, 6, 24, 2.0, True), (torch.bfloat16, 2, 128, None, False), (torch.float16, 40, 16, None, True)],
)
def test_paged_attention_is_dense_attention(device, monkeypatch, dtype, heads, dim, soft_cap, has_sinks):
    first, last = [0, 0, 70, 5], [0, PAGE - 1, 2 * PAGE, PAGE]
    query, sinks = torch.randn(4, heads, dim).to(dtype), torch.randn(heads).to(dtype)
    table, caches = torch.randperm(12).view(4, 3), torch.randn(2, 12, 2, PAGE, dim).to(dtype)
    expected = []
    for row in range(4):
        tokens = torch.arange(last[row] + 1)
        keys, values = both = torch.randn(2, len(tokens), 2, dim).to(dtype)
        caches[:, table[row, tokens // PAGE], :, tokens % PAGE] = both.transpose(0, 1)
        visible = visible_keys([first[row]], [last[row]], len(tokens))
        output, lse = dense_attention(query[row, None].double(), keys.double(), values.double(), visible, 0.2, soft_cap)
        expected.append(output * torch.sigmoid(lse - sinks)[..., None] if has_sinks else output)
    inputs = [part.to(device) for part in (query, *caches, table, torch.tensor(first), torch.tensor(last))]
    found = attend_paged(*inputs, 0.2, soft_cap, sinks.to(device) if has_sinks else None)
    assert_close(found, torch.cat(expected), dtype)
    for density in (0, 2):  # The torch path scores all the first pages, or only a copy of those that it needs.
        monkeypatch.setattr(torch_paged_attention, "_LEAST_DENSITY", density)
        plan = plan_pages(table.numpy(), np.array(first), np.array(last), device)
        found = attend_by_page(*inputs[:3], plan, 0.2, soft_cap, sinks.to(device) if has_sinks else None)
        assert_close(found, torch.cat(expected), dtype)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_oss", {"num_hidden_layers": 1}), ("qwen3_5_text", {"num_hidden_layers": 2, **LINEAR_ATTENTION})],
)
def test_a_replayed_step_gives_the_states_of_a_plain_pass(tmp_path, device, monkeypatch, family, changes):
    monkeypatch.setattr(graphs, "_ROW_MULTIPLE", 2)
    # A GPU's grouped product needs bf16 to run without a wait.
    dtype, tolerance = ("bfloat16", 0.1) if device.type == "cuda" else ("float32", 1e-4)
    folder = save_target(tmp_path, family, **changes)
    target = load_target(folder, [1], 1, "triton", device, dtype=dtype)
    assert target.mode.uses_fla == (family == "qwen3_5_text")
    plain = load_target(folder, [1], 1, "torch", device, dtype=dtype)
    replayer = graphs.Graphs(forbid_waits=True) if device.type == "cuda" else RecordedGraphs()
    sizes = [(3, 2), (PAGE - 2, 7), (1, 3), (9, 3)]
    requests = [
        Request(index, torch.randint(256, (prompt,)).tolist(), Sampling(answer, ()), 0, with_states=True)
        for index, (prompt, answer) in enumerate(sizes)
    ]
    for done in Scheduler(PagedRunner(target, Capacity(3, 8 * PAGE, 2 * PAGE), replayer)).run(requests):
        tokens = torch.tensor([*done.request.prompt, *done.tokens], device=device)
        expected, decoded = plain.read(tokens, [len(tokens)]), slice(-len(done.tokens), None)
        assert relative_error(done.states.final[decoded], expected.final[decoded].cpu()) < tolerance
        assert (
            relative_error(done.states.aux_hidden_states[decoded], expected.aux_hidden_states[decoded].cpu())
            < tolerance
        )
    assert device.type == "cuda" or replayer.replays == 5
