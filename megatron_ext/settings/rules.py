"""The rule for each setting that follows from the target, the corpus and the budget.

Most rules look at T, the answer tokens that the run will train on. docs/defaults.md explains each rule.
"""

import math
from dataclasses import asdict, fields

import numpy as np

from megatron_ext.config import Config, Filled
from megatron_ext.drafting.spec import Spec
from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.rounds import Load, Server
from megatron_ext.settings import budget
from megatron_ext.settings.scale import Scale
from megatron_ext.settings.shape import MOST_SHARE, Shape, fastest_shape

type Rules = dict[str, Filled]

_MOST_EPOCHS, _ENOUGH_TOKENS = 5, 500e6
_LEAST_WINDOW = 128
_USUAL_CARD = "h100"


def with_rules(config: Config, scale: Scale, spec: Spec) -> Config:
    """Applies every rule. `spec` is the draft's provisional shape. Each rule sees the values of the rules before it."""
    config = config.fill_pending(_length(config, scale))
    tokens = planned_tokens(config, scale)
    if config.draft.path is None:
        config = config.fill_pending(_shape(config, scale, tokens, spec))
    config = config.fill_pending(
        _objective(config, scale, tokens, spec) | _batch(scale, tokens) | _evaluation(config, scale)
    )
    config = config.fill_pending(_rates(config, scale))
    return config.fill_pending(
        {"optimizer.head_lr": _rule(min(config.optimizer.lr, 1e-3), "optimizer.lr, at most 1e-3")}
    )


def planned_tokens(config: Config, scale: Scale) -> float:
    """Returns T, the answer tokens that the run will train on. With no limit of any kind, a run is one epoch."""
    train, corpus = config.train, scale.corpus
    limits = [budget.tokens_in_time(config, scale)]
    if train.epochs:
        limits.append(train.epochs * corpus.answer_tokens_an_epoch)
    if train.max_steps and "train.global_batch_size" in config.pending():  # T = steps x batch, solved for T.
        limits.append(max(train.max_steps * _least_step_tokens(scale), (3 * train.max_steps) ** 2))
    elif train.max_steps:
        limits.append(train.max_steps * train.global_batch_size * corpus.mean_answer)
    return corpus.answer_tokens_an_epoch if min(limits) == math.inf else max(min(limits), 1.0)


def planned_steps(config: Config, scale: Scale) -> int:
    return math.ceil(planned_tokens(config, scale) / (config.train.global_batch_size * scale.corpus.mean_answer))


def schedule_steps(config: Config, scale: Scale, steps_per_epoch: int, stored_steps: int | None = None) -> int:
    """Returns the length of the learning rate's schedule. `stored_steps` is that of a resumed run."""
    if most := config.train.most_steps(steps_per_epoch):
        return most
    if not config.train.minutes:
        return steps_per_epoch
    return stored_steps or planned_steps(config, scale)


def _length(config: Config, scale: Scale) -> Rules:
    if config.train.max_steps or config.train.minutes:
        return {"train.epochs": _rule(None, "as many as train.max_steps and train.minutes allow")}
    epochs = _within(1, round(_ENOUGH_TOKENS / scale.corpus.answer_tokens_an_epoch), _MOST_EPOCHS)
    return {"train.epochs": _rule(epochs, f"as many as make 500 million answer tokens, from 1 to {_MOST_EPOCHS}")}


def _shape(config: Config, scale: Scale, tokens: float, spec: Spec) -> Rules:
    rules = {"draft.window": _window(config, scale)}
    lifetime = tokens * (config.draft.growth or 1)
    if not scale.guesses_in_blocks:
        return rules | _fastest_shape(config, scale, lifetime, spec)
    mlp = min(_multiple(64, max(scale.width, lifetime**0.5)), scale.mlp_width)
    block = 15 if tokens >= 1e9 else _depth(tokens)
    return rules | {
        "draft.intermediate_size": _rule(mlp, "sqrt(T), from the target's width to its MLP's"),
        "draft.vocab_size": _rule(None, "the target's own head, which both engines share with a block drafter"),
        "draft.layers": _rule(_within(1, round(math.log10(lifetime)) - 3, 5), "log10(T) - 3, from 1 to 5"),
        "draft.depth": _rule(block, "log10(T) - 1, from 3 to 7, and 15 from a billion tokens"),
    }


def _fastest_shape(config: Config, scale: Scale, tokens: float, spec: Spec) -> Rules:
    """Sizes the draft for `plan.gpu`, and never for the card that is present, so that a dry run elsewhere agrees."""
    card, corpus = config.plan.known_cards()[(config.plan.gpu or _USUAL_CARD).lower()], scale.corpus
    load = Load(config.plan.concurrency, corpus.mean_length - corpus.mean_answer, corpus.mean_answer)
    names = [field.name for field in fields(Shape)]
    given = {name: getattr(spec, name, 1) for name in names if f"draft.{name}" not in config.pending()}
    shape = fastest_shape(Server(scale.served, Rates.of(card), load), spec, scale.mlp_width, tokens, given)
    wording = f"the fastest to serve on {card.name}, with at most {MOST_SHARE:.1%} of the target's weights"
    return {f"draft.{name}": _rule(size, wording) for name, size in asdict(shape).items()}


def _window(config: Config, scale: Scale) -> Filled:
    """Sets the window to the median row's length.

    Training then meets every distance that the served draft will, and also rows whose start is outside the window.
    """
    if not scale.has_only_full_attention:
        return _rule(None, "none, since beside this target's kinds of layer a window may double vLLM's KV cache")
    chain = max(config.draft.guesses, config.eval.chain_lengths[-1])
    window = max(_multiple(64, float(np.median(scale.corpus.lengths))), _LEAST_WINDOW, 2 * chain)
    if scale.context and window >= scale.context:
        return _rule(None, "none, since the rows fill the target's context")
    return _rule(window, f"the median row's length, and at least {_LEAST_WINDOW}")


def _objective(config: Config, scale: Scale, tokens: float, spec: Spec) -> Rules:
    draft, is_block = config.draft, scale.guesses_in_blocks
    served = spec.vocab_size if draft.path else min(draft.vocab_size or math.inf, spec.target_vocab_size)
    in_loss = max(_power_of_two(16 * tokens**0.5), 1024)
    is_frozen = draft.head_init == "target" if "draft.freeze_head" in config.pending() else draft.freeze_head
    rules = {
        "draft.freeze_head": _rule(is_frozen, "unless the head starts at random"),
        "draft.loss_vocab_size": _rule(
            in_loss if is_frozen and in_loss < served else None, "16 sqrt(T) of a frozen head's most frequent rows"
        ),
    }
    return rules if is_block else rules | {"draft.depth": _rule(_depth(tokens), "log10(T) - 1, from 3 to 7")}


def _batch(scale: Scale, tokens: float) -> Rules:
    size = max(round(max(3 * tokens**0.5, _least_step_tokens(scale)) / scale.corpus.mean_answer), 1)
    return {"train.global_batch_size": _rule(size, "3 sqrt(T) answer tokens, and at least 800 and 0.8 x width")}


def _least_step_tokens(scale: Scale) -> float:
    """Returns the fewest answer tokens for a step.

    Muon's own work grows with the width, and would dominate a smaller step.
    """
    return max(800, 0.8 * scale.width)


def _rates(config: Config, scale: Scale) -> Rules:
    steps, step_tokens = planned_steps(config, scale), config.train.global_batch_size * scale.corpus.mean_answer
    rate, wording = min(0.3 / scale.width**0.5 / max(steps, 25) ** 0.125, 1e-2), "0.3 / sqrt(width) / steps^(1/8)"
    if config.optimizer.name == "adamw":
        rate, wording = rate / 4, f"{wording}, a quarter of that for AdamW"
    if config.draft.path:
        rate, wording = rate / 4, f"{wording}, and a quarter for a trained draft"
    momentum = round(1 - _within(0.05, 4 / steps**0.5, 0.2), 2)
    return {
        "optimizer.lr": _rule(float(f"{rate:.2g}"), wording),
        "optimizer.muon_momentum": _rule(momentum, "1 - 4 / sqrt(steps), from 0.8 to 0.95"),
        "optimizer.muon_steps": _rule(
            3 if step_tokens < 4 * scale.width else 5, "3, or 5 from 4 x width tokens a step"
        ),
    }


def _evaluation(config: Config, scale: Scale) -> Rules:
    settings = config.eval
    seconds = scale.answering_s(256, settings.max_new_tokens, settings.batch_size) * len(settings.all_temperatures)
    prompts = int(_within(16, 256 * budget.EVALUATING * budget.seconds_in(config) / seconds, 256))
    return {"eval.max_prompts": _rule(prompts, "256, or what a tenth of train.minutes can answer, and at least 16")}


def _depth(tokens: float) -> int:
    return _within(3, round(math.log10(tokens)) - 1, 7)


def _rule(value: object, wording: str) -> Filled:
    return Filled(value, f"the rule: {wording}")


def _within[N: float](least: N, value: N, most: N) -> N:
    return min(max(value, least), most)


def _power_of_two(value: float) -> int:
    """Returns the power of two that is nearest by ratio."""
    return 1 << max(round(math.log2(value)), 0)


def _multiple(unit: int, value: float) -> int:
    return unit * max(round(value / unit), 1)
