"""Answers dialogues with a model in this process."""

import itertools
from collections.abc import Iterable, Iterator

from megatron_ext.data.templating import ChatFormat
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.generation.sampling import Samplings
from megatron_ext.target.decoding import Sampling, complete
from megatron_ext.target.model import Target


class LocalModel:
    """The target's own decoder, which answers `batch_size` dialogues at a time."""

    def __init__(self, target: Target, chat: ChatFormat, samplings: Samplings, batch_size: int) -> None:
        self._target, self._chat, self._samplings, self._batch_size = target, chat, samplings, batch_size

    def finish(self, dialogues: Iterable[Dialogue]) -> Iterator[Dialogue]:
        """Yields each dialogue once it is done."""
        for batch in itertools.batched(dialogues, self._batch_size):
            while asking := [dialogue for dialogue in batch if dialogue.needs_prompt]:
                self._reply(asking, [self._chat.user_opening()] * len(asking), self._samplings.prompts)
            while waiting := [dialogue for dialogue in batch if not dialogue.done]:
                prompts = [self._chat.request(dialogue.messages, dialogue.given) for dialogue in waiting]
                self._reply(waiting, prompts, self._samplings.answers)
            yield from batch

    def _reply(self, dialogues: list[Dialogue], prompts: list[list[int]], sampling: Sampling) -> None:
        answers = complete(self._target, prompts, sampling, [dialogue.request_seed for dialogue in dialogues])
        for dialogue, prompt, tokens in zip(dialogues, prompts, answers, strict=True):
            stopped = tokens[-1] in sampling.stop_ids
            text = self._chat.tokeniser.decode(tokens[:-1] if stopped else tokens)
            dialogue.take(Reply({"role": "assistant", "content": text}, not stopped, prompt, tokens))
