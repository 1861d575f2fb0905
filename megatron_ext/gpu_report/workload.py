"""A made-up target of Qwen3-8B's shape, with data for each recipe. On a CPU all of it is tiny.

The target's layers are random, but its embedding and head make it count down: token n is followed by n - 1, and token 0
ends the answer. So a prompt's last token decides how long its answer is, with nothing changed in the decoder.
"""

import json
import shutil
import string
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from megatron_ext.errors import require
from megatron_ext.files import gigabytes, write_text
from megatron_ext.kernels.paths import PATHS, Kernels

GOING_ON = 0.72
"""The share of chains that continue at each depth, for a moderately good draft."""
_END, _START = "<|im_end|>", "<|im_start|>"
_TEMPLATE = (  # It has no generation prompt, so the user's last token is the one that the target counts down from.
    "{% for message in messages %}{% if message.role == 'assistant' %}{{ message.content }}<|im_end|>"
    "{% else %}<|im_start|>{{ message.content }}{% endif %}{% endfor %}"
)
_PLAIN_TOKENS = [*string.printable, _START]
_FIRST_CODE_POINT = 0x10000
_EMBEDDING_SIZE, _TOP_LOGIT = 4.0, 12.0
"""The embedding outweighs what all the random layers add to it."""


@dataclass(frozen=True)
class Workload:
    """The target's shape, and the sizes of the jobs. A pair gives the fewest and the most tokens."""

    shape: dict[str, int]
    conversations: int
    conversation_tokens: tuple[int, int]
    prompt_tokens: int
    answers: int
    answer_tokens: tuple[int, int]
    eval_prompts: int
    disk_bytes: float
    """The disk space for the target, and for a draft's checkpoint and export."""

    def config(self) -> Any:
        rope = {"rope_type": "default", "rope_theta": 1e6}
        common = {"max_position_embeddings": 40_960, "initializer_range": 0.008, "tie_word_embeddings": False}
        return AutoConfig.for_model("qwen3", **self.shape, **common, rope_parameters=rope, eos_token_id=0)

    def rows(self) -> list[dict[str, list[int]]]:
        """Returns conversations of random tokens from the vocabulary's first fifth. Their last 70% is supervised."""
        random, rows = np.random.default_rng(0), []
        for length in random.integers(*self.conversation_tokens, self.conversations, endpoint=True):
            tokens, mask = random.integers(1, self.shape["vocab_size"] // 5, length), np.arange(length) >= 0.3 * length
            rows.append({"input_ids": tokens.tolist(), "loss_mask": mask.astype(int).tolist()})
        return rows

    def answer_lengths(self) -> list[int]:
        return np.random.default_rng(0).integers(*self.answer_tokens, self.answers, endpoint=True).tolist()

    def prompts(self, last_tokens: Iterable[int]) -> Iterator[dict[str, str]]:
        random = np.random.default_rng(0)
        for last in last_tokens:
            tokens = [*random.integers(1, self._counted, self.prompt_tokens - 2), last]
            yield {"prompt": "".join(chr(_FIRST_CODE_POINT + token) for token in tokens)}

    def write_in(self, folder: Path, device: str) -> None:
        """Writes `target`, `train.jsonl`, `prompts.jsonl` and `eval.jsonl`."""
        free, needed = shutil.disk_usage(folder).free, int(self.disk_bytes)
        require(free > needed, f"The timings need {gigabytes(needed)} in TMPDIR, which has {gigabytes(free)} free.")
        self._model(device).save_pretrained(folder / "target", max_shard_size="2GB")
        self.tokenizer().save_pretrained(folder / "target")
        # No evaluated token is in a trained row, so the draft is never right, and each answer takes the most rounds.
        unseen = range(self._counted - self.eval_prompts, self._counted)
        files = {"train": self.rows(), "prompts": self.prompts(self.answer_lengths()), "eval": self.prompts(unseen)}
        for name, rows in files.items():
            write_text(folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    @property
    def _counted(self) -> int:
        """The tokens below this one are each a character of their own. The rest spell plain text."""
        return self.shape["vocab_size"] - len(_PLAIN_TOKENS)

    def tokenizer(self) -> PreTrainedTokenizerFast:
        tokens = [_END, *(chr(_FIRST_CODE_POINT + token) for token in range(1, self._counted)), *_PLAIN_TOKENS]
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
        backend.decoder = decoders.Fuse()
        backend.add_special_tokens([_END, _START])
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)

    @torch.no_grad()
    def _model(self, device: str) -> Any:
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(self.config(), dtype=torch.bfloat16)
        embedding = model.get_input_embeddings().weight
        width = embedding.shape[1]
        signs = embedding.sign()  # Signs give all rows the same norm.
        embedding.copy_(signs * _EMBEDDING_SIZE)
        model.get_output_embeddings().weight.copy_(signs.roll(-1, 0) * (_TOP_LOGIT / width))
        return model


def _shape(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, head_dim: int, vocab: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


WORKLOADS = {
    "cuda": Workload(
        _shape(4096, 12_288, 36, 32, 8, 128, 151_936), 500, (500, 2500), 200, 2000, (100, 3000), 256, 25e9
    ),
    "cpu": Workload(_shape(64, 96, 8, 2, 1, 32, 512), 12, (10, 30), 8, 12, (3, 20), 3, 1e7),
}


@contextmanager
def chains_going_on() -> Iterator[None]:
    """Makes `GOING_ON` of the chains continue at each depth, since a random draft would end them all at once."""
    with patch.dict(PATHS, {name: replace(path, score=partial(_score, path)) for name, path in PATHS.items()}):
        yield


def _score(kernels: Kernels, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses, hit, near = kernels.score(*arguments)
    return losses, hit, _flags(near.device)[: len(near)]


@cache
def _flags(device: torch.device) -> Tensor:
    """Returns fixed flags, so that the trial of the two kernel paths still agrees. Reading them launches nothing."""
    return (torch.rand(1 << 20, generator=torch.Generator().manual_seed(0)) < GOING_ON).to(device)
