"""Answers dialogues with a model in this process."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from megatron_ext.data.templating import ChatFormat
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.generation.sampling import Samplings
from megatron_ext.target.decoding import Sampling, complete
from megatron_ext.target.model import States, Target

_SORTED_BATCHES = 32


class LocalModel:
    """The target's own decoder, which answers `batch_size` dialogues at a time.

    `capture` gets the tokens of each prompt with its answer, their states, the dialogue's tokens before that, and
    how many of the last tokens were the head's top token.
    """

    def __init__(
        self,
        target: Target,
        chat: ChatFormat,
        samplings: Samplings,
        batch_size: int,
        capture: Callable[[list[int], States, list[int], int], None] | None = None,
    ) -> None:
        self._capture = capture
        self._target, self._chat, self._samplings, self._batch_size = target, chat, samplings, batch_size

    def finish(self, dialogues: Iterable[Dialogue]) -> Iterator[Dialogue]:
        """Yields each dialogue once it is done."""
        for batch in itertools.batched(self._like_with_like(dialogues), self._batch_size):
            while asking := [dialogue for dialogue in batch if dialogue.needs_prompt]:
                self._reply(asking, [self._chat.user_opening()] * len(asking), self._samplings.prompts)
            while waiting := [dialogue for dialogue in batch if not dialogue.done]:
                prompts = [self._chat.request(dialogue.messages, dialogue.given) for dialogue in waiting]
                self._reply(waiting, prompts, self._samplings.answers, captured=self._capture is not None)
            yield from batch

    def _like_with_like(self, dialogues: Iterable[Dialogue]) -> Iterator[Dialogue]:
        """A batch is padded to its longest prompt, so several batches at a time are sorted by length."""
        for window in itertools.batched(dialogues, _SORTED_BATCHES * self._batch_size):
            yield from sorted(window, key=lambda dialogue: -len(str(dialogue.messages)))

    def _reply(
        self, dialogues: list[Dialogue], prompts: list[list[int]], sampling: Sampling, captured: bool = False
    ) -> None:
        seeds, states = [dialogue.request_seed for dialogue in dialogues], dict[int, States]()
        answers = complete(self._target, prompts, sampling, seeds, states.__setitem__ if captured else None)
        is_greedy = sampling.temperature == 0 and sampling.repetition_penalty == 1
        for row, (dialogue, prompt, tokens) in enumerate(zip(dialogues, prompts, answers, strict=True)):
            if self._capture and captured:
                self._capture(prompt + tokens, states.pop(row), dialogue.last_ids, len(tokens) if is_greedy else 0)
            stopped = tokens[-1] in sampling.stop_ids
            text = self._chat.tokeniser.decode(tokens[:-1] if stopped else tokens)
            dialogue.take(Reply({"role": "assistant", "content": text}, not stopped, prompt, tokens))
