"""The choice, given the trials. `on_device/test_trial.py` runs real ones."""

from dataclasses import replace

import pytest
import torch

from megatron_ext.errors import UserError
from megatron_ext.kernels import selection
from megatron_ext.kernels.selection import choose_kernels, decide
from megatron_ext.kernels.trial import Trial
from tests.support.drafts import SPEC

CPU, FASTER, SLOWER, WRONG = torch.device("cpu"), Trial(None, 0, 1, 2), Trial(None, 0, 3, 2), Trial("it is wrong")


@pytest.mark.parametrize(
    ("setting", "trials", "choice"),
    [
        ("auto", [FASTER], "triton"),
        ("auto", [SLOWER], "torch"),
        ("auto", [FASTER, SLOWER], "torch"),
        ("auto", [FASTER, WRONG], "torch"),
        ("triton", [SLOWER], "triton"),
    ],
)
def test_the_faster_path_that_agrees_on_all_ranks_is_taken_and_logged(setting, trials, choice, log):
    assert decide(setting, trials) == choice
    assert f"Kernels: {choice}" in log.text


def test_a_deterministic_run_does_not_choose_by_time(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert decide("auto", [SLOWER]) == "triton"


def test_with_triton_any_ranks_fault_is_an_error():
    with pytest.raises(UserError, match=r"on rank 1 it is wrong\. Set draft\.kernels=torch"):
        decide("triton", [FASTER, WRONG])


def test_a_cpu_takes_the_torch_path_and_needs_the_interpreter_for_the_other(monkeypatch):
    monkeypatch.setattr(selection, "INTERPRETED", False)
    assert choose_kernels("auto", SPEC, "cross_entropy", torch.float32, CPU) == "torch"
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        choose_kernels("triton", SPEC, "cross_entropy", torch.float32, CPU)


def test_a_head_size_without_a_kernel_is_named_before_anything_runs(log):
    wide, gpu = replace(SPEC, head_dim=512), torch.device("cuda")
    assert choose_kernels("auto", wide, "cross_entropy", torch.bfloat16, gpu) == "torch"
    assert "the head size, 512, is not a multiple of 8 up to 256" in log.text
