from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.drafting import fitting
from megatron_ext.eagle3.model import Eagle3Draft, unrolled_logits
from megatron_ext.eagle3.start import fit_start
from tests.support.drafts import SPEC, transitions_of
from tests.support.runs import column, train

WIDE = replace(SPEC, hidden_size=256, head_dim=64, target_vocab_size=500, vocab_size=500)


@pytest.mark.parametrize("fc_norm", [False, True])
def test_an_untrained_draft_continues_a_repeat(fc_norm):
    spec = replace(WIDE, fc_norm=fc_norm, rope={"rope_type": "default", "rope_theta": 1e5})
    embedding, mixing = torch.randn(500, 256), torch.randn(512, 768)

    def conversation():
        tokens = torch.randperm(500)[:50].repeat(2)
        return tokens, torch.cat([embedding[tokens], embedding[tokens.roll(1)]], 1) @ mixing, torch.randn(100, 256)

    def accuracy():
        (tokens, taps, _), anchors = conversation(), np.arange(52, 98)
        logits = next(unrolled_logits(draft, embedding, tokens.numpy(), taps, anchors, 1))[:, 0]
        return (logits.argmax(-1) == tokens[anchors + 2]).float().mean()

    draft = Eagle3Draft(spec, torch.arange(500))
    draft.lm_head.weight.data.copy_(embedding / 16)
    assert accuracy() < 0.1
    fit_start(draft, embedding, transitions_of([conversation() for _ in range(30)]))
    assert accuracy() > 0.8


def test_an_untrained_draft_guesses_what_the_taps_foretell():
    embedding, mixing = torch.randn(500, 256), torch.randn(256, 768)

    def conversation():
        tokens = torch.randperm(500)[:100]
        return tokens, embedding[tokens.roll(-2)] @ mixing, embedding[tokens.roll(-1)]

    draft = Eagle3Draft(replace(WIDE, fc_norm=True), torch.arange(500))
    draft.lm_head.weight.data.copy_(embedding / 16)
    fit_start(draft, embedding, transitions_of([conversation() for _ in range(30)]))
    (tokens, taps, _), anchors = conversation(), np.arange(10, 90)
    logits = next(unrolled_logits(draft, embedding, tokens.numpy(), taps, anchors, 1))[:, 0]
    assert (logits.topk(3).indices == tokens[anchors + 2, None]).any(1).float().mean() > 0.8


def test_rows_outside_the_loss_do_not_shape_the_start():
    embedding, rows = torch.randn(500, 256), torch.arange(0, 500, 5)
    sample = [(torch.randint(500, (100,)), torch.randn(100, 768), torch.randn(100, 256)) for _ in range(10)]
    whole, pruned = Eagle3Draft(WIDE, torch.arange(500)), Eagle3Draft(replace(WIDE, vocab_size=100), rows)
    whole.loss_rows = rows
    pruned.lm_head.weight.data.copy_(whole.lm_head.weight[rows])
    for part in ("fc", "midlayer"):
        pruned.get_submodule(part).load_state_dict(whole.get_submodule(part).state_dict())
    for draft in (whole, pruned):
        torch.manual_seed(0)
        fit_start(draft, embedding, transitions_of(sample))
    torch.testing.assert_close(whole.midlayer.state_dict(), pruned.midlayer.state_dict())


class LargestInFp32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not function.is_view:
            self.size = max(self.size, result.numel())
        return result


def test_its_scratch_grows_with_neither_the_sample_nor_the_vocabulary(monkeypatch):
    spec = replace(WIDE, target_vocab_size=4000, vocab_size=4000)
    embedding, sample = (
        torch.randn(4000, 256).bfloat16(),
        transitions_of([(torch.randint(4000, (3001,)), *torch.randn(3001, 1024).bfloat16().split(768, 1))]),
    )
    whole = Eagle3Draft(spec, torch.arange(4000))
    chunked, sizes = deepcopy(whole), []
    for draft, rows in ((whole, 10_000), (chunked, 320)):  # The size is taken from every 16th row.
        monkeypatch.setattr(fitting, "CHUNK_ROWS", rows)
        torch.manual_seed(0)
        with LargestInFp32() as largest:
            fit_start(draft, embedding, sample)
        sizes.append(largest.size)
    inputs = 768 + spec.kv_heads * spec.head_dim
    assert sizes == [3000 * inputs, inputs * inputs]
    torch.testing.assert_close(whole.state_dict(), chunked.state_dict(), atol=1e-4, rtol=1e-3)


def test_it_is_the_same_from_live_and_cached_features(plain_run, tmp_path):
    for mode in ("always", "never"):
        train(*plain_run, "draft.attention_init=copying", f"features.cache={mode}", f"output_dir={tmp_path / mode}")
    assert column(tmp_path / "always", "loss") == column(tmp_path / "never", "loss")
