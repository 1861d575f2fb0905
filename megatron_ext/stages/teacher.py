"""Chooses where the target runs, in this process or in vLLM, for reading conversations and for answering prompts."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from megatron_ext.data.corpus import Corpus
from megatron_ext.drafting.speculation import Transcript, transcribe
from megatron_ext.errors import require
from megatron_ext.features.live import LiveFeatures
from megatron_ext.features.remote import RemoteFeatures, RemoteTarget
from megatron_ext.features.source import FeatureSource
from megatron_ext.generation.sampling import request_fields
from megatron_ext.stages.session import Session
from megatron_ext.target.decoding import Sampling


class Transcriber(Protocol):
    """A function that answers prompts as `drafting.speculation.transcribe` does, wherever the target runs."""

    def __call__(
        self, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[int], beyond: int = 0
    ) -> list[Transcript]: ...


def live_source(session: Session, corpus: Corpus, taps: Sequence[int], beside_training: bool) -> FeatureSource:
    if not session.config.serves_target:
        return LiveFeatures(session.target(taps))
    target = session.engines.served(taps, session.embedding_and_head, beside_training)
    longest, context = int(corpus.lengths.max()), session.engines.context
    require(
        session.config.features.servers or longest < context,  # vLLM reads nothing without answering one token.
        f"A conversation has {longest} tokens, and vLLM reads at most {context - 1} with this target. "
        f"Set data.max_length={context - 1}.",
    )
    return RemoteFeatures(target, corpus)


def transcriber(session: Session, taps: Sequence[int], temperature: float = 0.0) -> Transcriber:
    if not session.config.serves_target:
        return partial(transcribe, session.target(taps))
    require(
        temperature == 0 or samples_rightly(session),
        "While it gives hidden states, vLLM's CPU build samples from the wrong distribution. Remove eval.temperatures, "
        "or evaluate without vLLM.",
    )
    return partial(_transcribe_served, session.engines.served(taps, session.embedding_and_head))


def samples_rightly(session: Session) -> bool:
    """Whether the engine does while it gives hidden states. Its CPU build is taken to be the one beside a CPU's run."""
    return session.world.device.type != "cpu"


def _transcribe_served(
    target: RemoteTarget, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[int], beyond: int = 0
) -> list[Transcript]:
    settings = [request_fields(sampling) | {"seed": seed} for seed in seeds]
    completions = target.client.complete(prompts, settings)
    lengths = [len(completion.answer) for completion in completions]
    texts = [prompt + completion.answer for prompt, completion in zip(prompts, completions, strict=True)]
    if beyond:
        onwards = {"max_tokens": beyond, "ignore_eos": True, "stop_token_ids": []}
        completions = target.client.complete(texts, [fields | onwards for fields in settings])
        texts = [text + completion.answer for text, completion in zip(texts, completions, strict=True)]
    return [
        Transcript(len(prompt), text, [target.taps_of(completion.states)], length)
        for prompt, text, completion, length in zip(prompts, texts, completions, lengths, strict=True)
    ]
