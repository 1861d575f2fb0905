"""The target in servers: the vLLM that a run starts, or the user's own. The ranks hold only its embedding and head."""

import logging
import math
import shlex
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.backends.base import Generation, Host, Reader, Transcriber, Writer
from megatron_ext.backends.engines import Engines, state_layers
from megatron_ext.backends.flags import numerics_flags
from megatron_ext.config import Config
from megatron_ext.data.chat.images import Images
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.errors import require
from megatron_ext.features.remote import RemoteFeatures, RemoteTarget
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.journal import A_SERVER, WEIGHTS, WRITER
from megatron_ext.generation.limits import Window
from megatron_ext.generation.sampling import request_fields
from megatron_ext.generation.server import Capture, RemoteModel
from megatron_ext.parallel.world import Poll
from megatron_ext.serving.process import MODEL_NAME, states_flags
from megatron_ext.serving.prompts import IMAGE_FLAG
from megatron_ext.serving.states import StatesClient
from megatron_ext.target.decoding import Request, Sampling

logger = logging.getLogger(__name__)

_EVALUATED_AT_ONCE = 16
"""The default of `eval.batch_size` with an engine, whose free memory we can't see."""


@dataclass
class _Connection:
    """The client of the servers that were last asked for hidden states."""

    urls_and_taps: tuple[list[str], list[int]] | None = None
    target: RemoteTarget | None = None


class _RemoteReader(Reader):
    @abstractmethod
    def target(self, taps: Sequence[int], beside_training: bool = False, longest_prompt: int = 0) -> RemoteTarget: ...

    def features(self, corpus: Corpus, taps: Sequence[int], beside_training: bool, fp8: bool = False) -> RemoteFeatures:
        return RemoteFeatures(self.target(taps, beside_training), corpus)

    def transcriber(self, taps: Sequence[int], requests: Sequence[Request]) -> Transcriber:
        sampling = requests[0].sampling
        require(
            sampling.temperature == 0 or self._samples_correctly,
            f"Answers are needed at temperature {sampling.temperature:g}, for eval.temperatures or a logged request. "
            "While it gives hidden states, vLLM's CPU build samples from the wrong distribution. Remove engine.python "
            "and features.server, to use transformers.",
        )
        target = self.target(taps, longest_prompt=max(len(request.prompt) for request in requests))

        def answer(requests: Sequence[Request], poll: Poll) -> Generator[tuple[int, Transcript]]:
            for batch in _batches(requests, self.host.config):
                poll()
                yield from zip((request.index for request in batch), _transcripts(target, batch), strict=True)

        return answer

    @property
    def _samples_correctly(self) -> bool:
        """Returns True if vLLM samples correctly while it gives hidden states.

        Its CPU build doesn't, and a run on a CPU is assumed to use that build.
        """
        return self.host.world.device.type != "cpu"

    def _connect(self, urls: list[str], taps: Sequence[int], advice: str, key_env: str | None = None) -> RemoteTarget:
        """Checks every server, and every rank's view of the shared folder. `advice` ends each error."""
        files, world, frozen = self.host.files, self.host.world, self.host.embedding_and_head
        connection = self.host.shared(_Connection)
        if connection.target is None or connection.urls_and_taps != (urls, list(taps)):
            require(frozen.final_norm, f"The final norm of {files.name} was not found, so vLLM can't give its states.")
            shape = len(state_layers(files, taps)), frozen.embedding.shape[1]
            with world.together():
                client = StatesClient(urls, *shape, self.host.config.features.timeout_s, advice, key_env)
            self.host.stack.enter_context(closing(client))
            target = RemoteTarget(client, frozen, len(taps), self.host.chat.images)
            prompt = files.tokenizer.encode("Name three rivers, and say where each of them flows.")
            with world.together():
                for url in urls if world.leads else [urls[world.rank % len(urls)]]:
                    target.require_same_model(url, prompt)
            connection.urls_and_taps, connection.target = (urls, list(taps)), target
        return connection.target


class VllmBackend(_RemoteReader, Writer):
    """Engines that the run starts on its own devices, from `engine.python`."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.flags = numerics_flags(host.config.engine.args)

    @cached_property
    def engines(self) -> Engines:
        return Engines(self.host)

    def check(self) -> None:
        self.engines.check(needs_states=True)

    def release(self) -> None:
        self.host.shared(_Connection).target = None
        self.engines.release()

    def target(self, taps: Sequence[int], beside_training: bool = False, longest_prompt: int = 0) -> RemoteTarget:
        url = self.engines.url(taps, beside_training, longest_prompt)
        return self._connect([url], taps, f"See {self.host.engine_logs}.")

    def features(self, corpus: Corpus, taps: Sequence[int], beside_training: bool, fp8: bool = False) -> RemoteFeatures:
        source = super().features(corpus, taps, beside_training)
        longest, most = int(corpus.lengths.max()), self.engines.state.context - 1  # It must answer one token.
        require(
            longest <= most,
            f"A conversation has {longest} tokens, and vLLM reads at most {most} with this target. "
            f"Set data.max_length={most}.",
        )
        return source

    def can_capture(self, answers: Sampling, writes_prompts: bool) -> bool:
        samples = answers.temperature > 0 or writes_prompts
        if samples and (answers.min_p > 0 or not self._samples_correctly):
            logger.info("No features are captured: vLLM would then ignore min_p, and on a CPU sample wrongly.")
            return False
        return True

    def answerer(self, generation: Generation) -> RemoteModel:
        config, captured = self.host.config, generation.captured
        ours = replace(config.generate, server=self.engines.url(generation.taps), api_key_env=None)
        share = math.ceil(generation.pending / self.host.world.size)  # Or one rank might take all of a few prompts.
        window = Window.for_server(ours, min(self.engines.state.capacity, share))
        target = self.target(generation.taps) if captured else None

        def capture(tokens: list[int], images: Images, earlier: list[int]) -> None:
            """Captures an answer's hidden states.

            vLLM computes none for the last token, so it is asked again, and finds the rest in its prefix cache.
            """
            if captured and target and captured.has_room:
                captured.add(tokens, target.read(tokens[: config.data.max_length], images), earlier, images=images)

        return _remote_model(self.host, MODEL_NAME, generation, ours, window, capture if captured else None)


class UsersStates(_RemoteReader):
    """The running vLLM servers of `features.server`."""

    is_users = True

    def target(self, taps: Sequence[int], beside_training: bool = False, longest_prompt: int = 0) -> RemoteTarget:
        features = self.host.config.features
        flags = states_flags(state_layers(self.host.files, taps), "SHARED_FOLDER")
        flags += [IMAGE_FLAG] if self.host.chat.images else []
        advice = f"Serve the target with: {shlex.join(flags)}"
        return self._connect(features.servers, taps, advice, features.api_key_env)


class UsersAnswers(Writer):
    """The OpenAI-compatible server of `generate.server`. One rank can keep it busy."""

    @property
    def ranks_at_work(self) -> int:
        return 1

    @property
    def _model(self) -> str:
        return self.host.config.generate.model or self.host.files.name

    def description(self) -> dict[str, Any]:
        """Describes the server. The weights' digest is included only if they are on this machine already."""
        folder = Path(self.host.files.name).expanduser()
        has_weights = self.host.world.by_leader(lambda _: any(folder.glob("model*.safetensors")))
        weights = {WEIGHTS: self.host.target_digest} if has_weights else {}
        return {WRITER: A_SERVER, "generate.model": self._model, **weights}

    def my_batches(self, pending: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        return pending[:, None] if self.host.world.leads else []

    def answerer(self, generation: Generation) -> RemoteModel:
        config = self.host.config.generate
        return _remote_model(self.host, self._model, generation, config, Window.for_server(config), None)


def _batches(requests: Sequence[Request], config: Config) -> Iterator[Sequence[Request]]:
    """Splits the requests into batches.

    A batch's states are in memory together, so very long prompts make it smaller.
    """
    most = config.eval.batch_size or _EVALUATED_AT_ONCE
    while requests:
        fitting = most * config.data.max_length // max(len(request.prompt) for request in requests[:most])
        size = min(max(fitting, 1), most)
        yield requests[:size]
        requests = requests[size:]


def _transcripts(target: RemoteTarget, requests: Sequence[Request]) -> list[Transcript]:
    prompts, images = [list(one.prompt) for one in requests], [one.images for one in requests]
    settings = [request_fields(one.sampling) | {"seed": one.seed} for one in requests]
    completions = target.client.complete(list(map(target.prompt, prompts, images)), settings)
    lengths = [len(completion.answer) for completion in completions]
    texts = [prompt + completion.answer for prompt, completion in zip(prompts, completions, strict=True)]
    if beyond := requests[0].beyond:
        onwards = {"max_tokens": beyond, "ignore_eos": True, "stop_token_ids": []}
        asked = list(map(target.prompt, texts, images))
        completions = target.client.complete(asked, [fields | onwards for fields in settings])
        texts = [text + completion.answer for text, completion in zip(texts, completions, strict=True)]
    return [
        Transcript(len(prompt), text, [target.taps_of(completion.states)], length)
        for prompt, text, completion, length in zip(prompts, texts, completions, lengths, strict=True)
    ]


def _remote_model(
    host: Host,
    name: str,
    generation: Generation,
    config: GenerateConfig,
    window: Window,
    capture: Capture | None,
) -> RemoteModel:
    skips, harmony = host.config.data.on_bad_record == "skip", host.files.model_config.model_type == "gpt_oss"
    return RemoteModel(
        name, host.chat, generation.samplings, generation.limits, config, window, skips, harmony, capture
    )
