"""Chooses the prompts that a draft is measured on: unseen ones, each once, and a fair sample of many."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext.data.chat.images import Images, keyed
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.data.reading.prompts import read_located
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import require
from megatron_ext.evaluation.config import SHORT_ANSWER, EvalConfig
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.files import digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """An evaluation prompt, and the group that it is reported under."""

    tokens: list[int]
    group: str | None = None
    images: Images = ()

    @property
    def key(self) -> list[int]:
        """The tokens that identify the prompt.

        Any image's placeholders are replaced by values that identify the image.
        """
        return keyed(self.tokens, self.images).tolist() if self.images else self.tokens


def prompt_of(chat: ChatFormat, conversation: Conversation, last: bool = False, folder: Path | None = None) -> Prompt:
    """Returns the prompt of the conversation's first or `last` answer.

    Its images are kept in `folder`, or in memory.
    """
    tokens = chat.prompt(conversation, last)
    if not tokens:
        raise BadRecord("the prompt is empty")
    images = chat.images_in(tokens, conversation.messages)
    return Prompt(tokens, conversation.group, tuple(image.kept_in(folder) if folder else image for image in images))


@dataclass(frozen=True)
class Selection:
    """The prompts to measure on, and what a reader of the figures must know about them."""

    prompts: list[Prompt]
    repeats_left_out: int
    seen_left_out: int
    seen_included: int
    """The number of prompts that were trained on. It is above 0 only with `eval.seen=true`."""
    training_data_known: bool

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prompts"}

    def require_some(self) -> None:
        require(
            self.prompts,
            f"All {self.seen_left_out} evaluation prompts are also in the training data, and would flatter the "
            "draft. Give data.eval other prompts. For a check of memorising, set eval.seen=true.",
        )


def images_folder(cache: Path) -> Path:
    return cache / "eval-prompts" / "images"


def read_eval_prompts(
    chat: ChatFormat, config: DataConfig, cache: Path | None = None, by_file: bool = False
) -> list[Prompt]:
    """Reads each conversation of `data.eval` up to an answer. The images are kept in the `cache` folder."""
    convert = partial(prompt_of, chat, folder=cache and images_folder(cache))
    located = read_located(config.eval_sources(), config, convert, lambda: None)
    return [replace(prompt, group=_file_name(where)) if by_file else prompt for where, prompt in located]


def _file_name(where: str) -> str:
    """Returns the name of the file or the hub dataset that a record is from, such as `gsm8k`."""
    return Path(where.rpartition(", ")[0]).name.partition(".")[0]


def answerable(prompts: Sequence[Prompt], context: int, config: EvalConfig) -> list[Prompt]:
    """Returns the prompts that leave room for a short answer and a last chain, whatever `data.max_length` is."""
    room = min(config.max_new_tokens, SHORT_ANSWER) + config.chain_lengths[-1]
    fitting = [prompt for prompt in prompts if len(prompt.tokens) + room <= context]
    require(
        fitting,
        f"None of the {len(prompts)} evaluation prompts leaves room for {room} tokens in the target's context of "
        f"{context}. Give shorter prompts, or set eval.max_new_tokens below {SHORT_ANSWER}.",
    )
    if len(fitting) < len(prompts):
        logger.warning("Left out %d evaluation prompts that fill the target's context.", len(prompts) - len(fitting))
    return fitting


def select(prompts: Sequence[Prompt], trained: TrainedPrompts, chat_digest: str, config: EvalConfig) -> Selection:
    distinct: dict[tuple[int, ...], Prompt] = {}
    for prompt in prompts:
        distinct.setdefault(tuple(prompt.key), prompt)
    allowed = [prompt for prompt in distinct.values() if config.seen or prompt.key not in trained]
    chosen = _sample(allowed, config.max_prompts or len(allowed))
    return Selection(
        prompts=chosen,
        repeats_left_out=len(prompts) - len(distinct),
        seen_left_out=len(distinct) - len(allowed),
        seen_included=sum(prompt.key in trained for prompt in chosen),
        training_data_known=trained.chat_digest == chat_digest,
    )


def _sample(prompts: list[Prompt], size: int) -> list[Prompt]:
    """Returns a stratified sample, which keeps each group's proportion to within one prompt.

    It takes even steps through the groups, each shuffled by a hash.
    """
    if len(prompts) <= size:
        return prompts
    logger.info("Evaluating on a sample of %d of %d prompts (eval.max_prompts).", size, len(prompts))
    shuffled = sorted(range(len(prompts)), key=lambda index: (str(prompts[index].group), digest(prompts[index].key)))
    drawn = (shuffled[(2 * step + 1) * len(prompts) // (2 * size)] for step in range(size))
    return [prompts[index] for index in sorted(drawn)]


def public_group_names(groups: Sequence[str]) -> dict[str, str]:
    """Returns a shareable name for each group.

    A label such as `gsm8k` stays. Anything that could be a path, an address, a key or a sentence gets a number.
    """

    def is_label(group: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z][\w-]{0,23}", group, re.ASCII)) and sum(map(str.isdigit, group)) <= 3

    return {group: group if is_label(group) else f"group {number}" for number, group in enumerate(groups, 1)}
