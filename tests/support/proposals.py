"""Drafts for an engine to judge, and the proposals that it should make with them."""

import shutil

import numpy as np
import torch

from megatron_ext.evaluation.unseen import eval_prompts
from megatron_ext.run.drafts import load_draft, training_method
from megatron_ext.run.session import open_session
from megatron_ext.target.served import ServedTarget

WORDS = ["red", "blue fish", "sea " * 9, "one", "two", "sky"]


def prompts_of(config):
    with open_session(config) as session:
        return [prompt.tokens for prompt in eval_prompts(session)]


@torch.no_grad()
def export_scrambled(config, folder):
    """The run's draft and card, with random weights. A briefly trained draft's norms are near 1, which hides faults."""
    torch.manual_seed(0)
    with open_session(config) as session:
        draft = load_draft(session, str(config.folder / "draft"))
        for name, weight in draft.named_parameters():
            if "norm" in name or "markov" in name:
                weight.uniform_(*((0.3, 2) if "norm" in name else (-0.4, 0.4)))
            elif weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
        training_method(session).export(draft, folder, torch.float32, ServedTarget.of(session.files))
    shutil.copy(config.folder / "draft" / "README.md", folder)
    return folder


@torch.no_grad()
def our_proposals(config, folder, texts, count=3):
    with open_session(config) as session:
        draft = load_draft(session, str(folder))
        target, found = session.backend.reader.target(draft.spec.taps), []
        for text in texts:
            tokens, frozen = torch.tensor(text), session.embedding_and_head
            taps = target.read(tokens, [len(text)]).taps
            if decoder := draft.decoder(frozen.embedding, 1):  # Its guesses follow its own, and not the text's.
                decoder.read(tokens[None, 1:], taps[None, :-1])
                decoder.keep(torch.tensor([0]), torch.tensor([0]))
                found += decoder.guess(count).tolist()
            else:
                found += draft.guess_at(frozen, np.array(text), taps, np.array([len(text) - 2]), [count])[0].tolist()
    return found
