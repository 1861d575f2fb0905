"""One epoch in speculators' own `Trainer`, with its sampler, optimizers and schedule. It runs in that environment."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.gauges import clock_for
from benchmarks.peers import Speculators
from megatron_ext.gpu_report.cases import Conversation


def train_epoch(
    peer: Speculators, conversations: Sequence[Conversation], rate: float, batch: int, dtype: torch.dtype, seed: int
) -> float:
    """Trains the peer's draft from speculators' own first weights, and returns the seconds.

    Packing the batches is not timed. Each has `batch` tokens, with padding, as its own loader gives them.
    """
    from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2
    from speculators.train.trainer import Trainer, TrainerConfig

    device, draft = peer.case.device, peer.draft.float()
    torch.manual_seed(seed)
    draft.lm_head.requires_grad_(False)
    for weight in peer.named().values():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=draft.config.transformer_layer_config.initializer_range)
    packs = MultipackDistributedBatchSamplerV2(batch, [len(one.tokens) - 1 for one in conversations], 1, 0, seed=seed)
    batches: Any = [_padded(peer.prepare([conversations[index] for index in pack]), batch) for pack in packs]
    loss = {"ttt_steps": peer.depth, "ttt_step_loss_decay": 1.0, "loss_config": peer.loss_config}

    # Its trainer expects a GPU wherever it moves a tensor or waits for one.
    with (
        TemporaryDirectory() as folder,
        patch("speculators.train.trainer.get_local_rank", lambda: device),
        patch("torch.accelerator.synchronize", torch.get_device_module(device).synchronize),
    ):
        settings = {"optimizer": "muon", "muon_lr": rate, "hidden_states_dtype": dtype, "log_freq": len(batches)}
        config = TrainerConfig(rate, 1, folder, train_call_kwargs=loss, **settings)
        trainer, clock = Trainer(draft, config, DataLoader(batches, batch_size=None)), clock_for(device)
        trainer.device_type, started = device, clock()
        trainer.train_epoch(0)
        torch.get_device_module(device).synchronize()
        return clock() - started


def _padded(batch: dict[str, Tensor], tokens: int) -> dict[str, Any]:
    def pad(name: str, tensor: Tensor) -> Tensor:
        more = (0, 0) * (tensor.ndim - 2) + (0, tokens - tensor.shape[1])
        return F.pad(tensor, more, value=-1 if name == "document_ids" else 0)

    return {name: pad(name, tensor) for name, tensor in batch.items()} | {"error_records": 0}
