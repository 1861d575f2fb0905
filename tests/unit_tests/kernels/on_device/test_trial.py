from dataclasses import replace

import pytest
import torch

from megatron_ext.errors import UserError
from megatron_ext.kernels.paths import PATHS, TORCH
from megatron_ext.kernels.selection import choose_kernels, decide
from megatron_ext.kernels.spans import Spans
from megatron_ext.kernels.trial import TOLERANCES, run_trial
from tests.support.drafts import SPEC


@pytest.mark.parametrize(
    ("dtype", "loss"), [(torch.float32, "lk_alpha"), (torch.float16, "lk_lambda"), (torch.bfloat16, "cross_entropy")]
)
def test_the_kernels_pass_with_room_to_spare_and_draw_no_random_number_of_the_run(dtype, loss, device, log):
    trials, state = [], torch.get_rng_state()
    assert choose_kernels("triton", SPEC, loss, dtype, device, lambda own: trials.append(own) or trials) == "triton"
    assert 0 < trials[0].error < TOLERANCES[dtype] / 2
    assert "Kernels: triton. The two paths agree" in log.text
    assert torch.equal(state, torch.get_rng_state())


def attend_without_the_window(query, context, spans, own):
    return TORCH.attend(
        query, context, Spans.of(0 * spans.first.cpu().numpy(), spans.last.cpu().numpy(), query.device), own
    )


def swiglu_with_one_bad_gradient(gate, up):
    return TORCH.swiglu(torch.cat([gate[:-1], gate[-1:].detach()]), up)


def score_without_the_gradient(loss, logits, *labels):
    return TORCH.score(loss, logits.clone(), *labels)


def failing(*_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"attend": attend_without_the_window}, "attention differs"),
        ({"swiglu": swiglu_with_one_bad_gradient}, "SwiGLU differs"),
        ({"rotate": lambda states, _: states * torch.nan}, "RoPE differs from the torch path by nan"),
        ({"score": score_without_the_gradient}, "cross_entropy differs"),
        ({"rms_norm": failing}, "RMS norm failed with RuntimeError: Failed to find C compiler"),
    ],
)
def test_a_wrong_kernel_is_an_error_with_triton_and_a_warning_with_auto(broken, message, device, log, monkeypatch):
    monkeypatch.setitem(PATHS, "triton", replace(TORCH, **broken))
    with pytest.raises(UserError, match=message):
        choose_kernels("triton", SPEC, "cross_entropy", torch.bfloat16, device)
    assert decide("auto", [run_trial(SPEC, "cross_entropy", torch.bfloat16, device)]) == "torch"
    assert message in log.text
