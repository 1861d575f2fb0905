"""The target's fused pass over runs that go on from shared prefixes, against transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_ext.target import attention
from megatron_ext.target.attention import Stretch
from megatron_ext.target.continuing import Runs, keep_runs, read_runs, reason_not_to_continue
from tests.support.drafts import relative_error
from tests.support.targets import load_target, save_target


@pytest.mark.parametrize(("family", "most_keys"), [("llama", 1 << 16), ("gpt_oss", 30)])
def test_runs_see_the_kept_tokens_and_one_another(tmp_path, device, monkeypatch, family, most_keys):
    monkeypatch.setattr(attention, "_MOST_KEYS", most_keys)
    target = load_target(save_target(tmp_path, family, num_hidden_layers=2), [], 1, "triton", device, dtype="float32")
    assert reason_not_to_continue(target) is None
    system, history, first, second, apart = torch.randint(256, (32,)).split([11, 7, 3, 9, 2])
    kept = keep_runs(target, system.to(device), torch.arange(11, device=device), Runs([11], [[]]))
    whole = Stretch(True, 0, 11)
    runs = Runs([7, 3, 2, 9], [[whole], [whole, Stretch(False, 0, 4)], [], [Stretch(True, 0, 5)]])
    texts = [(system, history), (system, history[:4], first), (apart,), (system[:5], second)]
    tokens = torch.cat([parts[-1] for parts in texts]).to(device)
    positions = torch.cat([torch.arange(sum(map(len, parts)))[-len(parts[-1]) :] for parts in texts]).to(device)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").model.requires_grad_(False)
    expected = torch.cat([plain(torch.cat(parts)[None]).last_hidden_state[0, -len(parts[-1]) :] for parts in texts])
    assert relative_error(read_runs(target, tokens, positions, runs, kept).final.cpu(), expected) < 1e-4
