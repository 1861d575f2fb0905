"""Has the target answer the evaluation prompts, and counts what a draft gets right in each answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.evaluation.acceptance import replay
from megatron_ext.evaluation.prompts import Prompt
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.session import Session
from megatron_ext.target.decoding import Sampling


@dataclass(frozen=True)
class Answer:
    """The target's answer to one prompt, and the guesses that stood in each of its rounds."""

    prompt: Prompt
    tokens: list[int]
    accepted: list[int]
    replayed: dict[int, list[int]]
    """What `accepted` would be, by the number of draft tokens."""


type Answering = Callable[[Session, Drafter, Sequence[Prompt], float], list[Answer]]
"""At that temperature."""


def answer_prompts(session: Session, draft: Drafter, prompts: Sequence[Prompt], temperature: float) -> list[Answer]:
    """Every prompt's answer, in order, on every rank."""
    config, world, reader = session.config.eval, session.world, session.backend.reader
    sampling = Sampling(config.max_new_tokens, session.stop_ids, temperature)
    has_images, mine = any(prompt.images for prompt in prompts), {}
    transcribe = reader.transcriber(draft.spec.taps, sampling, config.chain_lengths[-1], draft, has_images)
    title = f"evaluating at temperature {temperature:g}, prompt"
    with world.together(reader.in_step) as poll, progress(title, len(prompts)) as bar:
        for batch in my_batches(session, prompts):
            poll()
            seeds = seeds_for(session, batch, len(prompts))
            with world.watchdog():
                asked = [prompts[index] for index in batch]
                transcripts = transcribe([one.tokens for one in asked], [one.images for one in asked], seeds, poll)
            for index, transcript in zip(batch, transcripts, strict=True):
                mine[index] = counted(session, draft, prompts[index], transcript)
            bar.advance(len(batch) * (1 if reader.in_step else world.size))
    return from_all_ranks(session, mine)


def my_batches(session: Session, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
    """Indices of prompts of like length. With a sharded target, every rank must go through them all.

    A batch is padded to its first prompt. If that is longer than `data.max_length`, the batch has fewer.
    """
    world, config = session.world, session.config
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
    mine = order if session.backend.reader.in_step else order[world.rank :: world.size]
    while mine:
        fitting = config.eval.batch_size * config.data.max_length // len(prompts[mine[0]].tokens)
        size = min(max(fitting, 1), config.eval.batch_size)
        yield mine[:size]
        mine = mine[size:]


def seeds_for(session: Session, batch: Sequence[int], prompts: int) -> list[int]:
    return [(session.config.train.seed * prompts + index) % 2**63 for index in batch]


def counted(session: Session, draft: Drafter, prompt: Prompt, transcript: Transcript) -> Answer:
    config = session.config.eval
    replayed = replay(draft, session.embedding_and_head, transcript, config.chain_lengths)
    accepted = transcript.accepted or replayed[config.guesses]  # The first, if it really speculated.
    return Answer(prompt, transcript.answer, accepted, replayed)


def from_all_ranks(session: Session, mine: dict[int, Answer]) -> list[Answer]:
    """In the order of their indices."""
    everyone = {index: answer for share in session.world.gather(mine) for index, answer in share.items()}
    return [everyone[index] for index in range(len(everyone))]


def by_images(answers: Sequence[Answer]) -> dict[str, list[list[int]]]:
    """Empty if no prompt has an image."""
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
