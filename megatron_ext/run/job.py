"""A job as it can be known without the target's weights: its data's sizes, its settings and its needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.cache import bytes_per_token
from megatron_ext.kernels.fused_attention import HEAD_DIMS
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.run.corpus import temporary_corpus
from megatron_ext.run.data_limits import is_too_small_to_split
from megatron_ext.run.device import Device, device_of
from megatron_ext.run.fp8 import assume_fp8
from megatron_ext.run.needs import Need, needs_of
from megatron_ext.run.resolve import provisional_spec, resolve_draft, scale_of
from megatron_ext.run.session import Session
from megatron_ext.run.sizes import resolve_sizes
from megatron_ext.settings.data import without_held_out
from megatron_ext.settings.device import with_kernels
from megatron_ext.settings.scale import CorpusSize, Devices, Scale


@dataclass(frozen=True)
class Data:
    """The sizes of a job's data."""

    size: CorpusSize
    manifest: Manifest | None = None
    """The corpus's manifest, unless the target has yet to write some of the answers."""
    unwritten: CorpusSize | None = None
    """The part of `size` that is a guess at those answers."""
    is_cached: bool = False

    @classmethod
    def of(cls, session: Session, corpus: Corpus, is_cached: bool = False) -> Self:
        weights = [source.weight for source in session.config.training_sources()]
        return cls(CorpusSize.of(corpus, weights), corpus.manifest, is_cached=is_cached)


@dataclass(frozen=True)
class Job:
    """A job with every setting resolved, as a real run on these devices would resolve it."""

    asked: Session
    """The session before the rules, from which other layouts are tried."""
    data: Data
    session: Session
    spec: Spec
    scale: Scale
    device: Device

    @classmethod
    def of(cls, asked: Session, data: Data, devices: Devices) -> Self:
        """The data's settings must be resolved. Every rank must call this."""
        scale = scale_of(asked, provisional_spec(asked), data.size, devices, data.is_cached)
        session, spec = resolve_draft(asked, scale)
        session = resolve_sizes(assume_fp8(_assume_kernels(session, spec, devices), spec, scale), spec, scale)
        return cls(asked, data, session, spec, scale, device_of(session))

    @cached_property
    def needs(self) -> list[Need]:
        """The needs of the job's phases, the tightest first."""
        return needs_of(self.session, self.spec, self.scale, self.device, generates=bool(self.data.unwritten))

    @property
    def cache_bytes_per_token(self) -> int:
        return bytes_per_token(len(self.spec.taps), self.spec.hidden_size, self.session.files.dtype(self.device.type))

    @property
    def cache_bytes(self) -> int:
        manifest = self.data.manifest
        tokens = manifest.tokens - manifest.shared_tokens if manifest else int(self.data.size.lengths.sum())
        return tokens * self.cache_bytes_per_token


def survey(session: Session) -> tuple[Session, Data]:
    """Tokenises the data without keeping it. If the corpus is too small to split, the session holds nothing out."""
    unwritten = _unwritten(session) if will_generate(session) else None
    data = _data(session, unwritten)
    if data.manifest and is_too_small_to_split(session, data.manifest):
        session = session.with_config(without_held_out(session.config))
        data = _data(session, unwritten)
    return session, data


def will_generate(session: Session) -> bool:
    config = session.config
    return config.trains_on_generated and not session.world.by_leader(lambda _: config.generated_file.exists())


def _assume_kernels(session: Session, spec: Spec, devices: Devices) -> Session:
    """Assumes that the trial on a GPU will choose Triton, as it did on an H100, wherever there are kernels."""
    if session.config.draft.kernels == "auto" and devices.type == "cuda" and spec.head_dim in HEAD_DIMS:
        return session.with_config(with_kernels(session.config, "triton"))
    return session


@progress("tokenising the prompts")
def _unwritten(session: Session) -> CorpusSize:
    """Estimates the conversations that the target has yet to write. A self-written prompt counts as half its limit."""
    config, chat = session.config, session.chat

    def measure(poll: Poll) -> np.ndarray:
        prompts = read_conversations(config.prompt_sources(), config.data, chat.prompt, poll)
        return np.fromiter(map(len, prompts), np.int64)

    if config.generate.prompts:
        lengths = session.world.by_leader(measure)
        require(len(lengths), "There are no prompts to answer in generate.prompts.")
    else:
        lengths = np.full(config.generate.num_prompts, config.generate.max_prompt_tokens // 2)
    return CorpusSize.guessed(np.minimum(lengths, config.data.max_length), config.generate.max_new_tokens)


def _data(session: Session, unwritten: CorpusSize | None) -> Data:
    sources = session.config.answered_sources() if unwritten else session.config.training_sources()
    if unwritten and not sources:
        return Data(unwritten, None, unwritten)

    def measure(poll: Poll) -> tuple[Manifest, CorpusSize]:
        with temporary_corpus(session, sources, poll) as corpus:
            return corpus.manifest, CorpusSize.of(corpus, [source.weight for source in sources])

    _ = session.chat  # Every rank takes part in loading it.
    manifest, size = session.world.by_leader(measure)
    return Data(size.with_guessed(unwritten), None, unwritten) if unwritten else Data(size, manifest)
