"""Answers dialogues with a model in this process."""

import itertools
from collections.abc import Iterable, Iterator

from megatron_ext.data.templating import ChatFormat
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.target.decoding import Sampling, complete
from megatron_ext.target.model import Target


class LocalModel:
    def __init__(self, target: Target, chat: ChatFormat, stop_ids: set[int], config: GenerateConfig) -> None:
        self._target, self._chat, self._batch_size = target, chat, config.batch_size
        self._answering = Sampling(config.max_new_tokens, stop_ids, config.temperature, config.top_p)
        self._asking = Sampling(config.max_prompt_tokens, stop_ids, temperature=1.0)

    def finish(self, dialogues: Iterable[Dialogue]) -> Iterator[Dialogue]:
        """Yields each dialogue once it is done."""
        for batch in itertools.batched(dialogues, self._batch_size):
            while asking := [dialogue for dialogue in batch if dialogue.needs_prompt]:
                self._reply(asking, [self._chat.user_opening()] * len(asking), self._asking)
            while waiting := [dialogue for dialogue in batch if not dialogue.done]:
                self._reply(waiting, [self._chat.request(d.messages, d.tools) for d in waiting], self._answering)
            yield from batch

    def _reply(self, dialogues: list[Dialogue], prompts: list[list[int]], sampling: Sampling) -> None:
        answers = complete(self._target, prompts, sampling, [dialogue.request_seed for dialogue in dialogues])
        for dialogue, tokens in zip(dialogues, answers, strict=True):
            stopped = tokens[-1] in sampling.stop_ids
            text = self._chat.tokenizer.decode(tokens[:-1] if stopped else tokens, clean_up_tokenization_spaces=False)
            dialogue.take(Reply({"role": "assistant", "content": text}, cut_off=not stopped))
