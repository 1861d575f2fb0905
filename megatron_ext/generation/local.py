"""Answers dialogues with a model in this process."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager

from megatron_ext.data.chat.images import Images
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.generation.limits import Limits
from megatron_ext.generation.sampling import Samplings
from megatron_ext.target.decoding import Completion, Request, Scheduler
from megatron_ext.target.model import States

type OpenDecoder = Callable[[Callable[[], None]], AbstractContextManager[Scheduler]]
"""Opens a decoder, given a function to call before each step. The decoder holds its memory until the block ends."""


class LocalModel:
    """Generates with the target's decoder in this process.

    After each answer, `capture` gets the tokens of the prompt and the answer, their hidden states, the dialogue's
    previous tokens, the number of trailing tokens that were chosen greedily, and the prompt's images.
    """

    def __init__(
        self,
        open_decoder: OpenDecoder,
        chat: ChatFormat,
        samplings: Samplings,
        limits: Limits,
        capture: Callable[[list[int], States, list[int], int, Images], None] | None = None,
    ) -> None:
        self._open_decoder, self._capture = open_decoder, capture
        self._chat, self._samplings, self._limits = chat, samplings, limits

    def finish(self, batches: Iterable[list[Dialogue]], poll: Callable[[], None]) -> Generator[Dialogue]:
        """Yields each dialogue once it is done. `poll` is called for each step."""
        asking: dict[int, Dialogue] = {}
        done: list[Dialogue] = []

        def requests(dialogues: Iterable[Dialogue]) -> Iterator[Request]:
            for dialogue in dialogues:
                if request := self._next_request(dialogue):
                    asking[request.index] = dialogue
                    yield request
                else:
                    done.append(dialogue)

        with self._open_decoder(poll) as decoder:
            for answer in decoder.run(requests(itertools.chain.from_iterable(batches))):
                dialogue = asking.pop(answer.request.index)
                self._take(dialogue, answer)
                for next_turn in requests([dialogue]):
                    decoder.submit(next_turn)
                yield from done
                done.clear()
        yield from done

    def _next_request(self, dialogue: Dialogue) -> Request | None:
        """Returns the dialogue's next request, or None if it is done."""
        if dialogue.needs_prompt:
            return Request(dialogue.index, self._chat.user_opening(), self._samplings.prompts, dialogue.request_seed)
        prompt = [] if dialogue.done else self._limits.request(dialogue, self._chat)
        if dialogue.done:  # A prompt that is too long also ends the dialogue.
            return None
        images, with_states = self._chat.images_in(prompt, dialogue.messages), self._capture is not None
        return Request(dialogue.index, prompt, self._samplings.answers, dialogue.request_seed, images, with_states)

    def _take(self, dialogue: Dialogue, answer: Completion) -> None:
        prompt, sampling, tokens = list(answer.request.prompt), answer.request.sampling, answer.tokens
        if self._capture and answer.states:
            is_greedy = sampling.temperature == 0 and sampling.repetition_penalty == 1
            greedy = len(tokens) if is_greedy else 0
            self._capture(prompt + tokens, answer.states, dialogue.last_ids, greedy, answer.request.images)
        stopped = tokens[-1] in sampling.stop_ids
        text = self._chat.tokeniser.decode(tokens[:-1] if stopped else tokens)
        dialogue.take(Reply({"role": "assistant", "content": text}, not stopped, prompt, tokens))
