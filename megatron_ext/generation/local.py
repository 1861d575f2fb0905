"""Answers dialogues with a model in this process."""

from collections.abc import Callable, Generator, Iterable, Iterator

from megatron_ext.data.chat.images import Images
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.generation.limits import Limits
from megatron_ext.generation.sampling import Samplings
from megatron_ext.target.decoding import Sampling, completions
from megatron_ext.target.model import States, Target


class LocalModel:
    """The target's own decoder.

    `capture` gets the tokens of each prompt with its answer, their states, the dialogue's tokens before that,
    how many of the last tokens were the head's top token, and the prompt's images.
    """

    def __init__(
        self,
        target: Target,
        chat: ChatFormat,
        samplings: Samplings,
        limits: Limits,
        capture: Callable[[list[int], States, list[int], int, Images], None] | None = None,
    ) -> None:
        self._capture = capture
        self._target, self._chat, self._samplings, self._limits = target, chat, samplings, limits

    def finish(self, batches: Iterable[list[Dialogue]], poll: Callable[[], None]) -> Generator[Dialogue]:
        """Yields each dialogue once it is done. `poll` is called for each token."""
        with self._target.polling(poll):
            for batch in batches:
                while asking := {d: self._chat.user_opening() for d in batch if d.needs_prompt}:
                    yield from self._reply(asking, self._samplings.prompts, captured=False)
                while waiting := [dialogue for dialogue in batch if not dialogue.done]:
                    prompts = {dialogue: self._limits.request(dialogue, self._chat) for dialogue in waiting}
                    yield from (dialogue for dialogue in waiting if dialogue.done)
                    if fitting := {dialogue: prompt for dialogue, prompt in prompts.items() if not dialogue.done}:
                        yield from self._reply(fitting, self._samplings.answers, captured=self._capture is not None)

    def _reply(self, asked: dict[Dialogue, list[int]], sampling: Sampling, captured: bool) -> Iterator[Dialogue]:
        """Answers each dialogue's prompt, and yields those that are then done."""
        dialogues, prompts = list(asked), list(asked.values())
        seeds = [dialogue.request_seed for dialogue in dialogues]
        is_greedy = sampling.temperature == 0 and sampling.repetition_penalty == 1
        images = [self._chat.images_in(prompt, dialogue.messages) for dialogue, prompt in asked.items()]
        context = self._limits.context
        for answer in completions(self._target, prompts, sampling, seeds, context, captured, images=images):
            dialogue, prompt, tokens = dialogues[answer.index], prompts[answer.index], answer.tokens
            if self._capture and answer.states:
                greedy = len(tokens) if is_greedy else 0
                self._capture(prompt + tokens, answer.states, dialogue.last_ids, greedy, images[answer.index])
            stopped = tokens[-1] in sampling.stop_ids
            text = self._chat.tokeniser.decode(tokens[:-1] if stopped else tokens)
            dialogue.take(Reply({"role": "assistant", "content": text}, not stopped, prompt, tokens))
            if dialogue.done:
                yield dialogue
