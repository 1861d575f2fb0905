"""A tiny run through the real loop, draft and checkpoints, on made-up conversations."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.block.spec import BlockSpec, as_dflash2
from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.files import CorpusWriter
from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Objective
from megatron_ext.drafting.spec import DecoderSpec, block_of
from megatron_ext.drafting.task import DraftingTask
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.batch import Features
from megatron_ext.features.cache import FeatureCache
from megatron_ext.methods import METHODS
from megatron_ext.monitoring.config import LogConfig
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.mtp.spec import spec_of
from megatron_ext.parallel.layouts import Layout
from megatron_ext.parallel.updater import Updater
from megatron_ext.parallel.world import World
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from megatron_ext.training.checkpoint import Checkpoints
from megatron_ext.training.config import TrainConfig
from megatron_ext.training.loop import Evaluation, Loop, Saving
from megatron_ext.training.trainer import Trainer

_SHAPE = DecoderSpec(32, 40, 2, 1, 16, 1e-5, {"rope_type": "default", "rope_theta": 1e4}, 64, 29, 24, [1, 2, 3])
SPEC = Eagle3Spec(**vars(_SHAPE), fc_norm=True)
_DFLASH = BlockSpec(**vars(replace(_SHAPE, layers=2)), depth=3, mask_token_id=28, own_head=True)
_WITH_EXPERTS = {
    "model_type": "glm4_moe",
    "vocab_size": SPEC.target_vocab_size,
    "hidden_size": SPEC.hidden_size,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
# The last expert never gets a token, and those before it get none in some steps.
_MTP = replace(spec_of(_WITH_EXPERTS, "The tiny run"), router_bias=[0, 0, 0, 0, -0.1, -0.2, -0.3, -1])
_DRAFTS: dict[str, tuple[Any, str]] = {
    "eagle3": (SPEC, "cross_entropy"),
    "dflash": (_DFLASH, "hard_cross_entropy"),
    "dflash2": (as_dflash2(replace(_DFLASH, vocab_size=_SHAPE.target_vocab_size), rank=8), "cross_entropy"),
    "dspark": (replace(_DFLASH, anchor_predicts=True, markov_rank=8, confidence_inputs=40), "dspark"),
    "mtp": (_MTP, "cross_entropy"),
}
EPOCHS = 2


@dataclass(frozen=True)
class Outcome:
    """A run's row of metrics for each step, and its weights after each step."""

    rows: list[dict[str, Any]]
    weights: list[dict[str, Tensor]]


class TinyRun:
    """A run of a tiny draft of any method, which any layout finishes in a second.

    An epoch is two full steps, of several micro-batches a rank, and a last step of one conversation.
    """

    def __init__(
        self,
        layout: Layout,
        world: World,
        scratch: Path,
        batch_size: int,
        freeze_head: bool = False,
        method: str = "eagle3",
    ) -> None:
        """`scratch` is an empty folder of this rank's own."""
        # The rate is large enough to move the weights, the limit clips, and the eps doesn't amplify rounding.
        settings = {"lr": 1e-2, "head_lr": None, "schedule": "linear", "warmup_fraction": 0.0, "min_lr_ratio": 0.1}
        optimizer = replace(layout.optimizer, **settings, clip_grad=0.1, eps=1e-4, weight_decay=0.1)  # type: ignore[arg-type]
        self.layout = Layout(layout.parallel, replace(layout.precision, initial_loss_scale=1024.0), optimizer)
        self.world, self.train = world, TrainConfig(EPOCHS, global_batch_size=batch_size, micro_batch_tokens=24)
        self._spec, loss = _DRAFTS[method]
        # Some of a block drafter's micro-batches are then recomputed, and some are not.
        rows = 16 if block_of(self._spec) else 48
        self.draft = DraftConfig(method, depth=3, chain_top_k=None, chunk_rows=rows, freeze_head=freeze_head, loss=loss)
        random = torch.Generator().manual_seed(0)
        embedding, head = torch.randn(2, SPEC.target_vocab_size, SPEC.hidden_size, generator=random).to(world.device)
        self._frozen = EmbeddingAndHead(embedding, Head(head / 2))
        self.corpus = _corpus(scratch / "corpus", 2 * batch_size + 1)
        self.order = Order(self.corpus.sources, [1], batch_size, seed=0)
        self._cache = FeatureCache(scratch, self.corpus, "made up", SPEC.taps, SPEC.hidden_size, torch.float32, 1 << 30)
        tokens = self.corpus.manifest.tokens
        aux_hidden_states, final = (
            torch.randn(tokens, count * SPEC.hidden_size, generator=random) for count in (len(SPEC.taps), 1)
        )
        self._cache.write(0, Features(aux_hidden_states, final, self._frozen.head.top_tokens(final.to(world.device))))

    @property
    def is_in_16_bits(self) -> bool:
        """True if the draft or its optimizer multiplies in 16 bits."""
        layout, device = self.layout, self.world.device
        is_muon_in_bf16 = layout.optimizer.name == "muon" and layout.muon_precision(device) == "medium"
        return layout.dtype(device) != torch.float32 or is_muon_in_bf16

    def task(self) -> tuple[Objective, DraftingTask]:
        """Returns a new objective and its task, with the same initial weights each time."""
        torch.manual_seed(0)
        method = METHODS[self.draft.method]()
        draft = method.draft_type(self._spec, torch.arange(self._spec.vocab_size))
        for weight in draft.parameters():
            if not weight.any():  # The checks measure a weight's error against its size.
                torch.nn.init.normal_(weight, std=0.1)
        objective = method.objective(draft, self._frozen, self.draft)
        return objective, DraftingTask(objective, self.corpus, self._cache, self.world.device, seed=0)

    def trainer(self) -> Trainer:
        objective, task = self.task()
        total = EPOCHS * self.order.steps_per_epoch
        updater = Updater(objective, self.layout, self.world, total, head=objective.draft.heads())
        detector = StragglerDetector(self.world.device, self.world.hosts)
        return Trainer(updater, task, self.corpus, detector, max_skipped=1)

    def run(self, folder: Path, stop_at: int | None = None) -> Outcome:
        """Runs the training loop. It resumes from a checkpoint in `folder`, which all ranks share, if there is one."""
        trainer, checkpoints = self.trainer(), Checkpoints(folder)
        if saved := checkpoints.newest(self.world):
            trainer.load(saved)
        outcome = Outcome([], [])

        def record(row: dict[str, Any]) -> None:
            outcome.rows.append(row)
            outcome.weights.append(dict(trainer.updater.whole_weights()))

        evaluation = Evaluation(4, lambda _: {"score": len(dict(trainer.updater.whole_weights()))}, "score")
        train, saving = replace(self.train, exit_after_steps=stop_at), Saving(checkpoints, every=100)
        Loop(trainer, self.order, train, LogConfig(every=1), record, saving, folder, evaluation).run()
        return outcome


def _corpus(folder: Path, count: int) -> Corpus:
    random = np.random.default_rng(0)
    with closing(CorpusWriter(folder)) as writer:
        for number, length in enumerate(random.integers(4, 24, count), 1):
            mask = random.random(length) < 0.6
            mask[0], mask[-1] = False, True
            writer.append(Example(random.integers(SPEC.target_vocab_size, size=length), mask), 0, f"made-up {number}")
        writer.finish()
    return Corpus(folder)
