"""Naming, adding and recognising a GPU."""

import pytest

from megatron_ext.api import load_config
from megatron_ext.errors import UserError
from megatron_ext.hardware.cards import CARDS, Card, recognise


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L40", None),
        ("NVIDIA A10G", None),
    ],
)
def test_a_card_is_recognised_by_whole_words(device, name):
    assert getattr(recognise(device, CARDS), "name", None) == name


def test_a_user_adds_a_card():
    plan = load_config(["plan.gpu=H20", "+plan.cards.h20={memory_gib:96,bandwidth_gb_s:4000,bf16_tflops:148}"]).plan
    assert plan.named_card() == recognise("NVIDIA H20", plan.known_cards().values()) == Card("h20", 96, 4000, 148)


def test_an_unknown_card_is_refused_with_the_key_that_adds_it():
    with pytest.raises(UserError, match=r"plan\.gpu=mi300x is not one of a10, ") as refusal:
        load_config(["plan.gpu=mi300x"])
    assert load_config(["plan.gpu=mi300x", str(refusal.value).split("'")[1]]).plan.named_card().name == "mi300x"


@pytest.mark.parametrize("figures", ["3", "{memory_gib:80}", "{memory_gib:0,bandwidth_gb_s:1,bf16_tflops:1}"])
def test_a_card_needs_its_figures(figures):
    with pytest.raises(UserError, match=r"plan\.cards\.x needs numbers above 0"):
        load_config([f"+plan.cards.x={figures}"])
