"""Holds our block drafters against speculators', with its default loss: DFlash 2's step, and DSpark's learning curve.

Nothing is timed. Both sides start from the same weights and read the same states.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.arena import contestant, made_up_case, write_case
from benchmarks.dspark_contestants import ANCHORS, RECIPE, WITH_KL
from benchmarks.workload import PLAIN_DRAFT, Workload, open_workload
from megatron_ext.data.corpus.order import GlobalBatch
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.task import DraftingTask
from megatron_ext.gpu_report.cases import gradient_difference
from megatron_ext.parallel.layouts import Layout
from megatron_ext.parallel.updater import Updater
from megatron_ext.run.drafts import training_method

_SHARED = [*PLAIN_DRAFT, "draft.freeze_head=true", "draft.loss=cross_entropy", "precision=fp32", "target.dtype=float32"]
_DFLASH2 = [*_SHARED, "draft.method=dflash2", "draft.vocab_size=null", "draft.layers=2", "draft.depth=7"]
_DSPARK = [*_SHARED, "draft.method=dspark", "draft.vocab_size=4096", "draft.layers=1", "draft.depth=4"]
_DSPARK += ["optimizer=muon", "optimizer.schedule=constant", "optimizer.warmup_fraction=0", "optimizer.head_lr=null"]
_DSPARK += [f"optimizer.{key}={value}" for key, value in RECIPE.items()]


def compare(overrides: Sequence[str], scratch: Path, peers: Sequence[str], tiny: bool) -> None:
    peer = "ours" if "ours" in peers else "speculators"
    with open_workload([*overrides, *_DFLASH2]) as workload:
        _compare_step(workload, scratch / "dflash2", peer, lengths=[24, 40] if tiny else [48, 64, 96])
    with open_workload([*overrides, *_DSPARK]) as workload:
        _compare_curves(workload, scratch / "dspark", peer, steps=4 if tiny else 48)


def _compare_step(workload: Workload, folder: Path, peer: str, lengths: list[int]) -> None:
    draft, frozen = workload.new_draft(), workload.session.embedding_and_head
    _scramble(draft)
    case, indices = _with_kl(made_up_case(folder, draft, frozen, lengths, "dflash2")), range(len(lengths))
    losses = np.zeros((2, len(lengths)))
    for side, name in enumerate(("ours", peer)):
        with contestant(name) as one:
            one.load(case, workload.session.world.device.type, workload.session.config.draft.guesses, chunk_rows=4096)
            for index in indices:
                losses[side, index] = one.call("loss", index=index)
                one.call("gradient", indices=[index], path=case / f"gradient-{side}-{index}")
    in_loss = np.abs(losses[0] / losses[1] - 1).max()
    gradients = ([load_file(case / f"gradient-{side}-{index}") for side in (0, 1)] for index in indices)
    in_gradient = np.max([gradient_difference(*pair) for pair in gradients])
    print(f"DFlash 2 against {peer}, with scrambled weights, over {len(lengths)} conversations:")
    print(f"  largest relative difference in the loss: {in_loss:.1e}; in any weight's gradient: {in_gradient:.1e}")


@torch.no_grad()
def _scramble(draft: Drafter) -> None:
    """A new draft's norms and convolutions change nothing, and its selector little, which would hide a fault."""
    for name, weight in draft.named_parameters():
        if "norm" in name or "base_kernel" in name:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        elif "kernel_projection" in name:
            weight.normal_(std=0.2 * weight.shape[1] ** -0.5)
        elif "codebook" in name:
            weight.normal_(std=0.3)


def _compare_curves(workload: Workload, folder: Path, peer: str, steps: int) -> None:
    """Trains on one conversation a step. Ours runs through megatron-core and our own Muon."""
    rows = np.resize([row for row in workload.members if _is_taken_whole(workload.corpus[row].mask)], steps).tolist()
    draft, session = workload.new_draft(), workload.session
    folder.mkdir()
    shards = [folder / f"row-{number}" for number in range(steps)]
    for row, path in zip(rows, shards, strict=True):
        save_file(workload.cache.fetch([row]).as_stored(), path)
    examples = [workload.corpus[row] for row in rows]
    case = write_case(folder, draft, session.embedding_and_head, examples, shards, np.arange(steps), "dspark")
    with contestant(peer) as one:
        one.load(_with_kl(case), session.world.device.type, session.config.draft.guesses, chunk_rows=4096)
        theirs = np.array(one.call("losses_in_training"))
    ours = np.array(_our_losses(workload, draft, rows))
    print(f"DSpark's mean loss in each quarter of {steps} steps:")
    for name, losses in (("ours", ours), (peer, theirs)):
        print(f"  {name}: {', '.join(f'{part.mean():.3f}' for part in np.array_split(losses, 4))}")
    differences = np.abs(ours / theirs - 1)
    print(f"  relative difference at the first step: {differences[0]:.1e}; the largest: {differences.max():.1e}")


def _our_losses(workload: Workload, draft: Drafter, rows: list[int]) -> list[float]:
    session, losses = workload.session, []
    config, world = session.config, session.world
    objective = training_method(session).objective(draft, session.embedding_and_head, config.draft)
    task = DraftingTask(objective, workload.corpus, workload.cache, world.device, config.train.seed)
    layout = Layout(config.parallel, config.precision, config.optimizer)
    updater = Updater(objective, layout, world, len(rows), head=draft.heads())
    for step, row in enumerate(rows, 1):
        (batch,) = task.load(GlobalBatch(step, 0, [row]), [[row]])
        updater.zero_grad()
        losses.append(updater.accumulate(task.to_device(batch), last=True).loss.item())
        updater.update()
    return losses


def _is_taken_whole(mask: np.ndarray) -> bool:
    """True if the conversation has one answer, all of whose anchors both sides take."""
    return 1 < mask.sum() <= ANCHORS and np.count_nonzero(mask[1:] & ~mask[:-1]) == 1


def _with_kl(case: Path) -> Path:
    path = case / "draft" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {WITH_KL: True}))
    return case
