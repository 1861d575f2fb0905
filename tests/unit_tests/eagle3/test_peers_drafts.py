"""Drafts that SpecForge, speculators and NeMo Automodel wrote themselves. `tests/stored/peers/write.py` made them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_ext.eagle3.published import read_draft
from tests.support.reference import dense_logits

STORED = Path(__file__).parents[2] / "stored" / "peers"
TAPS = {  # Into `hidden_states`, for a target of 8 layers. SpecForge counts layers' outputs.
    "specforge-sglang": [2, 4, 5],
    "specforge-hf": [1, 3, 6],
    "speculators-eagle3": [2, 4, 5],
    "speculators-eagle31": [1, 3, 6],
    "nemo-automodel-eagle3": [2, 4, 5],
    "nemo-automodel-eagle31": [2, 4, 5],
}


@pytest.mark.parametrize("name", TAPS)
def test_a_peers_draft_gives_that_peers_logits_at_every_depth(name):
    stored = load_file(STORED / name / "expected.safetensors")
    draft = read_draft(STORED / name, target_layers=8, embedding=stored["embedding"])
    assert draft.spec.taps == TAPS[name]
    assert torch.equal(draft.vocabulary, stored["vocabulary"])
    found = dense_logits(draft.spec, draft.state_dict(), stored["embedding"], stored["tokens"], stored["taps"], depth=3)
    for depth, (ours, theirs) in enumerate(zip(found, stored["logits"], strict=True)):
        anchors = len(stored["tokens"]) - 1 - depth  # Later chains have run past the last token.
        torch.testing.assert_close(ours[:anchors], theirs[:anchors], rtol=1e-4, atol=1e-4)
