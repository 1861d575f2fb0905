"""The other trainers as contestants. Each gets our loss mask and divisor, so that its gradient should be ours."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.gpu_report.cases import Case, Conversation
from megatron_ext.gpu_report.contestants import DEPTH_DECAY, Contestant

_WITH_FUSED_LOSS = " and the fused loss"
"""speculators' fused loss doesn't compile under torch 2.11, so its plain one is timed too."""


class Peer(Contestant):
    """Another trainer's step."""

    compiles_itself: ClassVar[bool] = True
    """True if the peer's own code applies `torch.compile` on a GPU. Otherwise `compile` does."""
    draft: Any

    def compile(self) -> None:
        raise NotImplementedError

    def named(self) -> dict[str, Tensor]:
        trained = ((name, weight) for name, weight in self.draft.named_parameters() if weight.requires_grad)
        return {name.removeprefix("model.").replace("layers.0.", "midlayer."): weight for name, weight in trained}

    def _load(self, embedding: nn.Embedding) -> None:
        """Casts only the weights, since RoPE's frequencies don't survive bf16."""
        for weight in self.module.to(self.case.device).parameters():
            weight.data = weight.data.to(self.case.dtype)
        embedding.requires_grad_(False).weight.data.copy_(self.case.embedding)
        trained = self.named()
        if trained.keys() != self.case.weights.keys():
            raise ValueError(f"Only one of the two drafts has {sorted(trained.keys() ^ self.case.weights.keys())}.")
        for name, weight in self.case.weights.items():
            trained[name].data.copy_(weight)

    def _columns(self, conversations: Sequence[Conversation]) -> dict[str, list[Tensor]]:
        """Each peer pairs a token's states with the token after it, and that token's label."""
        columns = {name: [getattr(one, name)[1:] for one in conversations] for name in ("tokens", "mask", "final")}
        columns["taps"] = [one.aux_hidden_states[:-1] for one in conversations]
        columns["real"] = [torch.ones_like(tokens) for tokens in columns["tokens"]]
        return columns

    def _padded(self, conversations: Sequence[Conversation]) -> dict[str, Tensor]:
        columns = self._columns(conversations)
        return {name: self._aligned(pad_sequence(parts, batch_first=True)) for name, parts in columns.items()}

    def _aligned(self, tensor: Tensor, value: int = 0) -> Tensor:
        """Moves [batch, length, ...] to the device, padded to the whole blocks that FlexAttention's masks need."""
        more = -tensor.shape[1] % 128 if self.case.device == "cuda" else 0
        return self.case.placed(F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, more), value=value))

    def _members(self) -> Tensor:
        return torch.isin(torch.arange(len(self.case.embedding)), self.case.vocabulary).to(self.case.device)

    def _teacher(self) -> Tensor:
        return self.case.placed(self.case.head[self.case.vocabulary])

    def _shares(self) -> list[float]:
        decays = [DEPTH_DECAY**depth for depth in range(self.depth)]
        return [decay / sum(decays) for decay in decays]


class Automodel(Peer):
    """NeMo Automodel 0.7, which is handed the target's probabilities."""

    compiles_itself = False

    def __init__(self, case: Case, depth: int, kernels: str | None = None) -> None:
        from nemo_automodel.components.speculative.eagle import Eagle3TrainerModule, LlamaEagle3DraftModel
        from transformers import LlamaConfig

        super().__init__(case, depth, kernels)
        config = LlamaConfig(**case.config)
        config.attn_implementation = self.kernels  # Its own key. The constructor would take it for transformers'.
        with torch.device(case.device):
            self.draft = LlamaEagle3DraftModel(config)
        self.module = Eagle3TrainerModule(
            self.draft, selected_token_ids=case.vocabulary, selected_token_mask=self._members(), ttt_steps=depth
        )
        self._load(self.draft.model.embed_tokens)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["flash_attention_2" if device == "cuda" and find_spec("flash_attn") else "eager"]

    def compile(self) -> None:
        from nemo_automodel.components.utils.compile_utils import CompileConfig, compile_module_inplace

        compile_module_inplace(self.draft, CompileConfig(enabled=True))

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        padded = self._padded(conversations)
        return {
            "input_ids": padded["tokens"],
            "attention_mask": padded["real"],
            "loss_mask": padded["mask"].long(),
            "aux_hidden_states": padded["taps"],
            "target_probs": (padded["final"] @ self._teacher().T).float().softmax(-1),
            "position_mask": padded["mask"][..., None],
        }

    def loss(self, batch: Any) -> Tensor:
        return self.module(**batch).loss


class Speculators(Peer):
    """speculators 0.9, with its head trained, as the others' is."""

    def __init__(self, case: Case, depth: int, kernels: str | None = None) -> None:
        from speculators.losses import resolve_loss_config
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
        from transformers import LlamaConfig

        super().__init__(case, depth, kernels)
        attention, fused, _ = self.kernels.partition(_WITH_FUSED_LOSS)
        self.loss_config = resolve_loss_config("kl_div", "fused" if fused else "eager")
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=LlamaConfig(**case.config, attn_implementation=attention),
            draft_vocab_size=len(case.vocabulary),
            **{key: case.config[key] for key in ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")},
        )
        with torch.device(case.device):
            self.module = self.draft = Eagle3DraftModel(config)
        self.draft.verifier_norm = nn.Identity()  # The features are already normed.
        self.draft.verifier_lm_head.weight.data.copy_(self._teacher())
        self.draft.lm_head.requires_grad_()
        self._load(self.draft.embed_tokens)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        if device != "cuda":
            return ["sdpa"]  # FlexAttention has no backward pass there.
        return ["simple_flex_attention", f"simple_flex_attention{_WITH_FUSED_LOSS}"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        """Packs the conversations, as speculators' own loader does."""
        columns = self._columns(conversations)
        columns["positions"] = [torch.arange(len(real)) for real in columns["real"]]
        packed = {name: self._aligned(torch.cat(parts)[None]) for name, parts in columns.items()}
        documents = torch.cat([real * number for number, real in enumerate(columns["real"])])
        return {
            "hidden_states": packed["taps"],
            "input_ids": packed["tokens"],
            "loss_mask": packed["mask"],
            "verifier_last_hidden_states": packed["final"],
            "document_ids": self._aligned(documents[None], value=-1),
            "position_ids": packed["positions"],
        }

    def loss(self, batch: Any) -> Tensor:
        settings = {"ttt_steps": self.depth, "ttt_step_loss_decay": DEPTH_DECAY, "loss_config": self.loss_config}
        _, loss, _ = self.module(**batch, **settings)
        return loss * self._shares()[0]  # Its depths' shares start at 1, and ours add up to 1.


class SpecForge(Peer):
    """SpecForge 0.2, which is handed the target's logits. Its loss is a Triton kernel, even on a CPU."""

    def __init__(self, case: Case, depth: int, kernels: str | None = None) -> None:
        from specforge.algorithms.eagle3.model import OnlineEagle3Model
        from specforge.modeling.draft import LlamaForCausalLMEagle3
        from transformers import LlamaConfig

        super().__init__(case, depth, kernels)
        config = LlamaConfig(**case.config | {"norm_output": True})  # To SpecForge this means a norm before the head.
        with torch.device(case.device):
            self.draft = LlamaForCausalLMEagle3(config, attention_backend=self.kernels)
        self.draft.t2d, self.draft.d2t = self._members(), case.vocabulary - torch.arange(len(case.vocabulary))
        self.module = OnlineEagle3Model(self.draft, depth, attention_backend=self.kernels)
        self._load(self.draft.embed_tokens)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        if device != "cuda":
            return ["sdpa"]
        return ["flex_attention", "fa"] if find_spec("flash_attn") else ["flex_attention"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        padded = self._padded(conversations)
        mask, logits = padded["mask"], padded["final"] @ self.case.placed(self.case.head).T
        # It divides by all positions, and we by the supervised ones at each depth.
        factors = [share * mask.numel() / int(mask[:, depth:].sum()) for depth, share in enumerate(self._shares())]
        return (padded["tokens"], padded["real"], logits, mask[..., None].long(), padded["taps"]), factors

    def loss(self, batch: Any) -> Tensor:
        inputs, factors = batch
        losses = self.module(*inputs)[0]
        return torch.stack([loss * factor for loss, factor in zip(losses, factors, strict=True)]).sum()


PEERS: dict[str, type[Peer]] = {"nemo-automodel": Automodel, "speculators": Speculators, "specforge": SpecForge}
