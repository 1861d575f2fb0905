"""Estimates how long each part of a job takes, from the work that it counts and the device's rates."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from megatron_ext.drafting.fitting import sample_tokens
from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.roofline import ModelShape, pass_seconds
from megatron_ext.run.device import rates_of
from megatron_ext.run.drafts import training_method
from megatron_ext.run.engine_size import EngineSize
from megatron_ext.run.job import Job
from megatron_ext.run.memory import empty_draft, muon_matrices
from megatron_ext.run.needs import reads_a_cache
from megatron_ext.run.plan import stored_steps
from megatron_ext.settings import budget
from megatron_ext.settings.rules import schedule_steps
from megatron_ext.target.decoding.capacity import MOST_SLOTS
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from megatron_ext.target.shape import shape_of

_WAIT_S = 3e-3
"""The time that a GPU idles when the host ends chains, at each depth of each chunk. It was measured on an H100."""
_HOST_S_A_TOKEN = 1.5e-3
"""The host's assumed part in one decoding step on a GPU."""
_OPTIMIZER_BYTES = 40
"""The bytes that a step reads and writes for each parameter, apart from Muon's products."""
_CPU_REACHED = 0.65
"""The fraction of a CPU's measured rates that whole runs of SmolLM2-135M reached on one thread."""
_GATHER_BYTES_PER_S, _DISK_BYTES_PER_S = 100e9, 1e9
_IMPORTS_S, _ENGINE_START_S = 10, 90
_TRIALS_S = {"cpu": 0, "cuda": 30}
"""The assumed time for compiling and trying the kernels."""
_ROWS_COUNTED = 256


@dataclass(frozen=True)
class Answers:
    """Some answers that the target writes, with their mean numbers of tokens."""

    count: float
    prompt: float
    answer: float
    longest: float
    at_once: int | None
    """The user's batch size, if they set one."""


@dataclass(frozen=True)
class _Runner:
    """The target as something runs it."""

    shape: ModelShape
    rates: Rates
    replicas: float
    cached_tokens: float
    """The tokens that one replica's KV cache has room for."""
    least_pass_s: float = 0.0

    def seconds(self, rows: float, tokens: float, context: float, scored: float | None = None) -> float:
        limits = [self.rates]
        if self.rates.name.endswith("cpu"):  # It first copies the weights into blocks, and only then multiplies.
            only_reading = replace(self.rates, flops=math.inf, fp8_flops=math.inf, layer_s=0)
            limits = [only_reading, replace(self.rates, bytes_per_s=math.inf)]
        seconds = sum(pass_seconds(self.shape, rates, rows, tokens, context, scored) for rates in limits)
        return max(seconds, self.least_pass_s)


class Duration:
    """The seconds that the parts of a job take. The user's own servers count as if they ran on the job's devices."""

    def __init__(self, job: Job) -> None:
        self._job, self._config, self._corpus = job, job.session.config, job.scale.corpus
        self._ranks, self._on_gpu = job.scale.devices.ranks, job.device.type == "cuda"
        self._draft = empty_draft(self._config, job.spec)
        self._target_rates = self._rates(job.session.files.dtype(job.device.type))
        self.rates = self._rates(getattr(torch, self._config.precision.dtype_name(job.device.type)))
        self.steps_an_epoch = max(
            math.ceil(round(self._corpus.rows_an_epoch) / self._config.train.global_batch_size), 1
        )

    @cached_property
    def steps(self) -> int:
        """The run's steps. Under `train.minutes`, they are those that fit in it."""
        config, job = self._config, self._job
        if not config.train.minutes:
            return schedule_steps(config, job.scale, self.steps_an_epoch, stored_steps(job.session))
        seconds, is_cached = budget.TRAINING * budget.seconds_in(config), reads_a_cache(job.session, job.scale)
        seconds -= min(self.generating, budget.GENERATING * budget.seconds_in(config))
        step_s = (self.drafts_epoch + (0 if is_cached else self.targets_epoch)) / self.steps_an_epoch
        fitting = (seconds - (self.targets_epoch if is_cached else 0)) / (step_s + self.optimizers_step)
        return max(int(min(fitting, config.train.most_steps(self.steps_an_epoch) or math.inf)), 1)

    @property
    def training(self) -> dict[str, float]:
        job, epochs = self._job, self.steps / self.steps_an_epoch
        readings = epochs
        if reads_a_cache(job.session, job.scale):
            unwritten = job.data.unwritten if self._config.features.capture else None
            readings = 1 - (unwritten.lengths.sum() / self._corpus.lengths.sum() if unwritten else 0)
        return {
            "start and end": self._start_and_end,
            "the target's pass": readings * self.targets_epoch,
            "the draft": epochs * self.drafts_epoch,
            "the optimizer": self.steps * self.optimizers_step,
        }

    @cached_property
    def generating(self) -> float:
        unwritten, config = self._job.data.unwritten, self._config
        if unwritten is None:
            return 0.0
        answer, prompt = unwritten.mean_answer, unwritten.mean_length - unwritten.mean_answer
        if not config.generate.prompts:  # The target writes the prompts too.
            answer, prompt = answer + prompt, 1
        longest = max(config.generate.max_new_tokens, answer)
        return self._answering(Answers(len(unwritten.lengths), prompt, answer, longest, config.generate.batch_size))

    def evaluating(self, prompts: float, prompt_tokens: float) -> float:
        """Returns the time for the target to answer that many prompts, and for the draft to replay the answers."""
        if not prompts:
            return 0.0
        settings, chains = self._config.eval, self._config.eval.chain_lengths
        answer = float(np.minimum(self._corpus.answers, settings.max_new_tokens).mean()) + chains[-1]
        answering = self._answering(
            Answers(prompts, prompt_tokens, answer, settings.max_new_tokens, settings.batch_size)
        )
        passes = sum(chains) if self._job.scale.guesses_in_blocks else chains[-1]
        replay = 2 * self._draft.weights_read() * passes * answer / self.rates.flops + self._on_gpu * passes * _WAIT_S
        in_training = self.steps // settings.every if settings.every else 0
        temperatures = len(settings.all_temperatures)
        replays = (temperatures + in_training) * math.ceil(prompts / self._ranks) * replay
        return (temperatures + bool(in_training and not self._config.train.minutes)) * answering + replays

    @cached_property
    def targets_epoch(self) -> float:
        """The time for the target to read the corpus once."""
        corpus, runner = self._corpus, self._runner
        if self._config.target.fp8 is True and not runner.shape.experts:
            runner = replace(runner, shape=replace(runner.shape, weight_bytes=1))
        tokens = float(corpus.repeats @ corpus.lengths)
        length = float(corpus.repeats @ corpus.lengths.astype(float) ** 2) / tokens  # This weights the long rows.
        batch, scored = self._micro_batch_tokens, length * corpus.mean_answer / corpus.mean_length
        passes = (tokens - sum(corpus.borrowed)) / batch
        replicas = self._ranks if self._config.target.shard else runner.replicas
        return passes * runner.seconds(batch / length, length, 0, scored) / replicas

    @cached_property
    def drafts_epoch(self) -> float:
        """The time of the draft's forward and backward passes in one epoch."""
        job, corpus, settings = self._job, self._corpus, self._config.draft
        table = torch.empty(job.spec.target_vocab_size, job.spec.hidden_size, device="meta")
        objective = training_method(job.session).objective(self._draft, EmbeddingAndHead(table, Head(table)), settings)
        rows = np.argsort(corpus.lengths)[:: math.ceil(len(corpus.lengths) / _ROWS_COUNTED)]
        costs = [objective.cost(int(corpus.lengths[row]), int(corpus.answers[row])) for row in rows]
        seconds = corpus.rows_an_epoch * np.average(costs, weights=corpus.repeats[rows]) / self.rates.flops
        if self._on_gpu and settings.chain_top_k and not job.scale.guesses_in_blocks:
            batches = corpus.rows_an_epoch * corpus.mean_length / self._micro_batch_tokens
            chains = corpus.answer_tokens_an_epoch * settings.anchor_fraction / batches
            seconds += batches * math.ceil(chains * settings.guesses / settings.chunk_rows) * settings.guesses * _WAIT_S
        return float(seconds) / self._ranks

    @cached_property
    def optimizers_step(self) -> float:
        """Each of Muon's iterations has two products of a matrix's shape, and one of its Gram matrix's."""
        shapes = [sorted(matrix.shape) for matrix in muon_matrices(self._config, self._draft)]
        flops = [self._config.optimizer.muon_steps * (4 * short**2 * long + 2 * short**3) for short, long in shapes]
        on_one_rank = max(sum(flops) / self._ranks, max(flops, default=0))
        return on_one_rank / self.rates.flops + _OPTIMIZER_BYTES * self._parameters / self.rates.bytes_per_s

    @property
    def _parameters(self) -> int:
        return sum(weight.numel() for weight in self._draft.parameters())

    @property
    def _micro_batch_tokens(self) -> float:
        a_ranks_step = math.ceil(self._config.train.global_batch_size / self._ranks) * self._corpus.mean_length
        return a_ranks_step / math.ceil(a_ranks_step / self._config.train.micro_batch_tokens)

    @property
    def _start_and_end(self) -> float:
        """The time to load and digest the target, fit the draft's start, save and export. Downloads are left out."""
        job, config = self._job, self._config
        on_disk = 2 * job.scale.target.total * 2 + 20 * self._parameters
        seconds = _IMPORTS_S + _TRIALS_S[job.device.type] + on_disk / _DISK_BYTES_PER_S
        if config.engine.python:  # It starts for each of its roles.
            seconds += (2 + bool(job.data.unwritten)) * _ENGINE_START_S
        if config.draft.path is None and config.draft.attention_init != "random":
            tokens, inputs = self._corpus.lengths.sum(), len(job.spec.taps) * job.spec.hidden_size
            sample = min(sample_tokens(job.spec.hidden_size), tokens)
            seconds += (4 * sample * inputs**2 + 2 * inputs**3) / self.rates.flops
            if not reads_a_cache(job.session, job.scale):
                seconds += self._ranks * self.targets_epoch * sample / tokens
        return float(seconds)

    def _answering(self, answers: Answers) -> float:
        """A batch stays full until the prompts run out. Its longest answers then end in one that is a quarter full."""
        runner, count = self._runner, math.ceil(answers.count / self._runner.replicas)
        context = answers.prompt + answers.answer / 2
        most = answers.at_once or MOST_SLOTS[self._job.device.type]
        rows = max(min(most, count, runner.cached_tokens // (answers.prompt + answers.answer)), 1)
        host_s = _HOST_S_A_TOKEN if self._on_gpu else 0
        full = count * answers.answer / rows * (runner.seconds(rows, 1, context) + host_s)
        thin = max(answers.longest - answers.answer, 0) * (runner.seconds(max(rows / 4, 1), 1, context) + host_s)
        return count / rows * runner.seconds(rows, answers.prompt, 0, scored=1) + full + thin

    @cached_property
    def _runner(self) -> _Runner:
        job, config, rates = self._job, self._config, self._target_rates
        if config.engine.python:
            engine, size = EngineSize.of(job.session, job.device.type), config.engine.tensor_parallel
            room = (job.device.memory - engine.weight_bytes) / engine.cache_bytes(1)
            return _Runner(engine.shape, rates.tensor_parallel(size), max(self._ranks // size, 1), 0.8 * room)
        shape = shape_of(job.session.files, job.device.type)
        shape = replace(shape, weight_bytes=shape.head_bytes)  # transformers dequantises it.
        if (
            config.target.shard and self._ranks > 1
        ):  # Each pass gathers all weights, and all ranks decode the same rows.
            return _Runner(shape, rates, 1, math.inf, shape.all_weight_bytes / _GATHER_BYTES_PER_S)
        room = (job.device.memory - shape.all_weight_bytes) / shape.cached_bytes(1)
        return _Runner(shape, rates, self._ranks, 0.8 * room)

    def _rates(self, dtype: torch.dtype) -> Rates:
        rates = rates_of(self._job.session, dtype)
        if self._on_gpu:
            return rates
        flops = _CPU_REACHED * rates.flops
        return replace(rates, bytes_per_s=_CPU_REACHED * rates.bytes_per_s, flops=flops, fp8_flops=flops)
