"""One draft step, by us and by each peer. Each class imports only its own package, and runs in its own environment."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Conversation:
    tokens: Tensor
    mask: Tensor
    taps: Tensor
    final: Tensor
    top: Tensor


class Case:
    """A folder with an exported draft, the target's two ends, and conversations with their feature shards."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self.folder, self.device, self.dtype = folder, device, dtype
        self.config = json.loads((folder / "draft" / "config.json").read_text())
        self.weights = load_file(folder / "draft" / "model.safetensors")
        stored = load_file(folder / "case.safetensors")
        self.embedding, self.head = (stored[name].to(device, dtype) for name in ("embedding", "head"))
        self.vocabulary, self.members = stored["vocabulary"], stored["members"]
        lengths = stored["lengths"].tolist()
        shards, start = (load_file(path) for path in json.loads((folder / "shards.json").read_text())), 0
        shard, self.conversations = next(shards), []
        for tokens, mask in zip(stored["tokens"].split(lengths), stored["mask"].split(lengths), strict=True):
            if start == len(shard["top"]):
                shard, start = next(shards), 0
            features = (shard[name][start : start + len(tokens)] for name in ("taps", "final", "top"))
            self.conversations.append(Conversation(tokens, mask, *features))
            start += len(tokens)

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.weights.items() if name not in ("d2t", "t2d")}


class Ours:
    """Its time includes working out the target's distribution, which Automodel is handed."""

    batchings = ("together",)

    def __init__(self, case: Case, depth: int, chunk_rows: int) -> None:
        from megatron_ext.drafting.config import DraftConfig
        from megatron_ext.eagle3.objective import Eagle3Objective
        from megatron_ext.eagle3.published import read_draft
        from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

        self.case, self.config = case, DraftConfig(depth=depth, chunk_rows=chunk_rows)
        objective = Eagle3Objective(
            read_draft(case.folder / "draft"), EmbeddingAndHead(case.embedding, Head(case.head)), self.config
        )
        self.module = objective.to(case.device, case.dtype)

    def prepare(self, conversations: list[Conversation]) -> Any:
        from megatron_ext.data.templating import Example
        from megatron_ext.drafting.protocols import Seeded
        from megatron_ext.features.batch import Features

        pack = [Seeded(Example(one.tokens.numpy(), one.mask.numpy()), [0]) for one in conversations]
        (batch,) = self.module.plan(pack, [pack])
        parts = (torch.cat([getattr(one, name) for one in conversations]) for name in ("taps", "final", "top"))
        return replace(batch, features=Features(*parts)).to(torch.device(self.case.device))

    def loss(self, batch: Any) -> Tensor:
        return self.module(batch).loss

    def named(self) -> dict[str, Tensor]:
        return dict(self.module.draft.named_parameters())


class Automodel:
    batchings = ("together", "one by one")

    def __init__(self, case: Case, depth: int, chunk_rows: int) -> None:
        from nemo_automodel.components.speculative.eagle import Eagle3TrainerModule, LlamaEagle3DraftModel
        from transformers import LlamaConfig

        self.case, self._teacher = case, case.head[case.vocabulary.to(case.device)]
        self._draft = LlamaEagle3DraftModel(LlamaConfig(**case.config))
        self._draft.freeze_embeddings()
        _load(self.named(), case.trained_weights())
        members = torch.zeros(len(case.embedding), dtype=torch.bool).index_fill(0, case.vocabulary, True)
        module = Eagle3TrainerModule(
            self._draft, selected_token_ids=case.vocabulary, selected_token_mask=members, ttt_steps=depth
        )
        self.module = module.to(case.device, case.dtype)
        self._draft.model.embed_tokens.weight.data.copy_(case.embedding)

    def prepare(self, conversations: list[Conversation]) -> Any:
        """Padded, and shifted as its recipe does. It gets our mask, so that the divisor is the same."""

        def padded(name: str, span: slice) -> Tensor:
            return pad_sequence([getattr(one, name)[span] for one in conversations], batch_first=True).to(
                self.case.device
            )

        ahead, mask = slice(1, None), padded("mask", slice(1, None))
        real = pad_sequence([torch.ones_like(one.tokens[1:]) for one in conversations], batch_first=True)
        return {
            "input_ids": padded("tokens", ahead),
            "attention_mask": real.to(self.case.device),
            "loss_mask": mask.long(),
            "aux_hidden_states": padded("taps", slice(-1)).to(self.case.dtype),
            "target_probs": (padded("final", ahead).to(self.case.dtype) @ self._teacher.T).float().softmax(-1),
            "position_mask": mask[..., None],
        }

    def loss(self, batch: Any) -> Tensor:
        return self.module(**batch).loss

    def named(self) -> dict[str, Tensor]:
        return _exported_names(self._draft)


class Speculators:
    """With its head trained, as the others' is. Its divisor is another, so its gradient isn't compared."""

    batchings = ("together", "one by one")

    def __init__(self, case: Case, depth: int, chunk_rows: int) -> None:
        from speculators.losses import resolve_loss_config
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
        from transformers import LlamaConfig

        self.case, self._depth = case, depth
        self._loss = resolve_loss_config("kl_div", "fused" if case.device == "cuda" else "eager")
        # Its default, flex attention, has no backward pass on a CPU.
        layer = LlamaConfig(
            **case.config, attn_implementation="simple_flex_attention" if case.device == "cuda" else "sdpa"
        )
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=len(case.vocabulary),
            norm_before_residual=False,
            fc_norm=case.config["fc_norm"],
        )
        module = Eagle3DraftModel(config)
        module.verifier_norm = torch.nn.Identity()  # The features are already normed.
        module.lm_head.requires_grad_()
        self.module = module.to(case.device, case.dtype)
        _load(self.named(), case.trained_weights())
        module.embed_tokens.weight.data.copy_(case.embedding)
        module.verifier_lm_head.weight.data.copy_(case.head[case.vocabulary.to(case.device)])

    def prepare(self, conversations: list[Conversation]) -> Any:
        """Packed, as its own loader does."""
        columns = {
            "hidden_states": [one.taps[:-1].to(self.case.dtype) for one in conversations],
            "input_ids": [one.tokens[1:] for one in conversations],
            "loss_mask": [one.mask[1:] for one in conversations],
            "verifier_last_hidden_states": [one.final[1:].to(self.case.dtype) for one in conversations],
            "document_ids": [torch.full_like(one.tokens[1:], n) for n, one in enumerate(conversations)],
            "position_ids": [torch.arange(len(one.tokens) - 1) for one in conversations],
        }
        return {name: torch.cat(parts)[None].to(self.case.device) for name, parts in columns.items()}

    def loss(self, batch: Any) -> Tensor:
        return self.module(**batch, ttt_steps=self._depth, ttt_step_loss_decay=0.8, loss_config=self._loss)[1]

    def named(self) -> dict[str, Tensor]:
        return _exported_names(self.module)


def _exported_names(module: torch.nn.Module) -> dict[str, Tensor]:
    trained = ((name, weight) for name, weight in module.named_parameters() if weight.requires_grad)
    return {name.removeprefix("model.").replace("layers.0.", "midlayer."): weight for name, weight in trained}


def _load(parameters: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    assert parameters.keys() == weights.keys(), parameters.keys() ^ weights.keys()
    for name, weight in weights.items():
        parameters[name].data.copy_(weight)


CONTESTANTS = {"ours": Ours, "nemo-automodel": Automodel, "speculators": Speculators}
