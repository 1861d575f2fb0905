"""Has the target answer the evaluation prompts, and counts what a draft gets right in each answer."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.evaluation.acceptance import replay
from megatron_ext.evaluation.prompts import Prompt
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.session import Session
from megatron_ext.target.decoding import Request, Sampling


@dataclass(frozen=True)
class Answer:
    """The target's answer to one prompt, and the number of accepted draft tokens in each of its rounds."""

    prompt: Prompt
    tokens: list[int]
    accepted: list[int]
    replayed: dict[int, list[int]]
    """The value that `accepted` would have for each number of draft tokens."""


type Answering = Callable[[Session, Drafter, Sequence[Prompt], float], list[Answer]]
"""A function that returns the answers to some prompts at a temperature, counted for a draft."""


def answer_prompts(session: Session, draft: Drafter, prompts: Sequence[Prompt], temperature: float) -> list[Answer]:
    """Returns every prompt's answer, in order, on every rank."""
    config = session.config.eval
    sampling = Sampling(config.max_new_tokens, session.stop_ids, temperature)
    mine = {}

    def count(index: int, transcript: Transcript) -> None:
        mine[index] = counted(session, draft, prompts[index], transcript)

    requests = requests_for(session, prompts, sampling, beyond=config.chain_lengths[-1])
    transcribe(session, requests, draft.spec.taps, count, f"evaluating at temperature {temperature:g}, prompt")
    return from_all_ranks(session, mine)


def requests_for(session: Session, prompts: Sequence[Prompt], sampling: Sampling, beyond: int) -> list[Request]:
    """Builds the requests.

    An engine verifies its last round past the answer's end, so the target writes `beyond` more.
    """
    first_seed, requests = session.config.train.seed * len(prompts), []
    for index, prompt in enumerate(prompts):
        fitted, seed = within_context(session, prompt, sampling), (first_seed + index) % 2**63
        requests.append(Request(index, prompt.tokens, fitted, seed, prompt.images, True, beyond))
    return requests


def within_context(session: Session, prompt: Prompt, sampling: Sampling) -> Sampling:
    """Returns the sampling, with a lower limit if the answer and a last chain could pass the target's context."""
    room = session.chat.context_length - len(prompt.tokens) - session.config.eval.chain_lengths[-1]
    return sampling if room >= sampling.max_new_tokens else replace(sampling, max_new_tokens=room)


def transcribe(
    session: Session,
    requests: Sequence[Request],
    taps: Sequence[int],
    take: Callable[[int, Transcript], None],
    title: str,
) -> None:
    """Calls `take` for each of this rank's share of the requests. With a sharded target, every rank has them all."""
    world, reader = session.world, session.backend.reader
    transcriber = reader.transcriber(taps, requests)
    ordered = sorted(requests, key=lambda request: -len(request.prompt))
    mine = ordered if reader.is_sharded else ordered[world.rank :: world.size]
    with (
        world.together(reader.is_sharded) as poll,
        progress(title, len(requests)) as bar,
        closing(transcriber(mine, poll)) as answered,
    ):
        for index, transcript in world.watchdog.over(answered):
            take(index, transcript)
            bar.advance(1 if reader.is_sharded else world.size)


def counted(session: Session, draft: Drafter, prompt: Prompt, transcript: Transcript) -> Answer:
    config = session.config.eval
    replayed = replay(draft, session.embedding_and_head, transcript, config.chain_lengths)
    return Answer(prompt, transcript.answer, replayed[config.guesses], replayed)


def from_all_ranks(session: Session, mine: dict[int, Answer]) -> list[Answer]:
    """Gathers the answers of all ranks, in the order of their indices."""
    everyone = {index: answer for share in session.world.gather(mine) for index, answer in share.items()}
    return [everyone[index] for index in range(len(everyone))]


def by_images(answers: Sequence[Answer]) -> dict[str, list[list[int]]]:
    """Splits the rounds by whether the prompt has an image. The result is empty if no prompt has one."""
    with_images = [answer.accepted for answer in answers if answer.prompt.images]
    without = [answer.accepted for answer in answers if not answer.prompt.images]
    parts = {"with images": with_images, "without images": without}
    return {name: rounds for name, rounds in parts.items() if rounds and with_images}


def by_group(answers: Sequence[Answer]) -> dict[str, list[list[int]]]:
    groups: dict[str, list[list[int]]] = {}
    for answer in answers:
        if answer.prompt.group is not None:
            groups.setdefault(answer.prompt.group, []).append(answer.accepted)
    return dict(sorted(groups.items()))
