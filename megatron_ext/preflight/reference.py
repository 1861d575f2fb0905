"""The tiny run in one process of plain torch: no megatron-core, no loop of ours, no collective."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.data.corpus.order import balance_ranks, micro_batches
from megatron_ext.drafting.task import DraftingTask
from megatron_ext.preflight.tiny_run import EPOCHS, Outcome, TinyRun


def reference_run(tiny: TinyRun, beside: Outcome | None = None) -> Outcome:
    """Runs the reference. The model computes in the run's dtype, from fp32 master weights.

    In 16 bits two correct runs drift apart by over 1% in six steps: a sum's last bit changes how a weight is rounded,
    and then which expert a token gets. So each step can start from the weights that the run `beside` had at that step.
    """
    layout, world, corpus = tiny.layout, tiny.world, tiny.corpus
    config, dtype = layout.optimizer, layout.dtype(world.device)
    model, task = tiny.task()
    masters = {name: weight.detach().to(world.device, copy=True) for name, weight in model.named_parameters()}
    trained = {name: masters[name] for name, weight in model.named_parameters() if weight.requires_grad}
    model.to(world.device, dtype)
    optimizers = _optimizers(tiny, trained)
    scale = layout.precision.initial_loss_scale if dtype == torch.float16 else 1.0
    total, outcome = EPOCHS * math.ceil(len(corpus) / tiny.train.global_batch_size), Outcome([], [])
    for step in range(1, total + 1):
        global_batch = tiny.order.global_batch(step)
        model.load_state_dict(masters)
        row: dict[str, Any] = {"loss": 0.0, "lr": config.lr * (1 - (1 - config.min_lr_ratio) * (step - 1) / total)}
        for master in trained.values():
            master.grad = torch.zeros_like(master)
        for batch in task.load(global_batch, _packs(tiny, task, global_batch.conversations)):
            model.zero_grad()
            loss = model(task.to_device(batch), *[scale] * model.runs_own_backward).loss
            (loss if model.runs_own_backward else loss * scale).backward()
            row["loss"] += loss.item()
            for name, master in trained.items():
                master.grad += model.get_parameter(name).grad.float() / scale  # type: ignore[operator,union-attr]
        row["grad_norms"] = norms = dict[str, float]()
        for name, master in trained.items():
            module = name.rpartition(".")[0]
            norms[module] = math.hypot(norms.get(module, 0.0), master.grad.norm())  # type: ignore[union-attr]
        row["grad_norm"] = float(torch.nn.utils.clip_grad_norm_(trained.values(), config.clip_grad or math.inf))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = row["lr"]
            optimizer.step()
        _round_moments(optimizers[0], tiny)
        outcome.rows.append(row)
        outcome.weights.append({name: master.clone() for name, master in masters.items()})
        if beside and step <= len(beside.weights):
            for name, master in masters.items():
                master.copy_(beside.weights[step - 1][name])
    return outcome


def _packs(tiny: TinyRun, task: DraftingTask, conversations: list[int]) -> list[list[int]]:
    """Returns the micro-batches. In 16 bits each one's gradient is rounded, so the split must match the run's."""
    if tiny.layout.dtype(tiny.world.device) == torch.float32:
        return [conversations]
    shares = balance_ranks(conversations, task.cost, tiny.world.size)
    return [pack for own in micro_batches(shares, tiny.corpus.lengths, tiny.train.micro_batch_tokens) for pack in own]


def _optimizers(tiny: TinyRun, weights: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
    config = tiny.layout.optimizer
    heads = {name for name in weights if "_head" in name or name.endswith("_codebook")}
    matrices = {name for name, weight in weights.items() if weight.ndim == 2} - heads
    by_muon = matrices if config.name == "muon" else set()
    groups = [
        {"params": [weight], "weight_decay": config.weight_decay if weight.ndim >= 2 else 0.0}
        for name, weight in weights.items()
        if name not in by_muon
    ]
    adam = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), eps=config.eps)
    if not by_muon:
        return [adam]
    from emerging_optimizers.orthogonalized_optimizers import Muon

    muon = Muon(
        [weights[name] for name in by_muon],
        momentum=config.muon_momentum,
        nesterov=True,
        weight_decay=config.weight_decay,
        num_ns_steps=config.muon_steps,
        extra_scale_factor=0.2,
        fp32_matmul_prec=tiny.layout.muon_precision(tiny.world.device),
    )
    plain = muon.scaled_orthogonalize_fn

    def balanced(direction: Tensor) -> Tensor:
        squares = direction.square().mean(0)
        scales = (squares + 1e-3 * squares.mean() + 1e-30) ** (-config.muon_balance / 2)
        update = plain(direction * scales)
        return F.normalize((update * scales).flatten(), dim=0).view_as(update) * update.norm()

    muon.scaled_orthogonalize_fn = balanced
    return [adam, muon]


def _round_moments(adam: torch.optim.Optimizer, tiny: TinyRun) -> None:
    for state in adam.state.values():
        for name in ("exp_avg", "exp_avg_sq"):
            if getattr(tiny.layout.precision, f"{name}_dtype") == "bf16":
                state[name].copy_(state[name].bfloat16())
