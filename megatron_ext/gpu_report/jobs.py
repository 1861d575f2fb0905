"""Runs the recipes as users do, on a made-up target."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ext import api
from megatron_ext.files import read_journal, write_text
from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.part import Journal
from megatron_ext.recipes.overrides import literal
from megatron_ext.stages import run

_PROMPTS = ["Why is the sea blue?", "Name a fish.", "What is 6 times 7?", "Say hello."]


def run_preflight(journal: Journal) -> None:
    folder = journal.scratch / "preflight"
    with journal.step("preflight") as result, logging_into(result, folder):
        settings = ["parallel=fsdp", "precision=bf16_precision_aware", "draft.kernels=triton", *_path_overrides(folder)]
        run("preflight", api.load_config(settings))


def run_job(journal: Journal) -> None:
    for kernels in ("auto", "triton"):
        folder = journal.scratch / f"job-{kernels}"
        with journal.step(f"draft.kernels={kernels}") as result, logging_into(result, folder):
            result.update(whole_job(folder, kernels))


def whole_job(folder: Path, kernels: str) -> dict[str, Any]:
    """Answers prompts, trains on the answers, exports and evaluates. Raises unless the loss falls."""
    steps, tokens = (20, 64) if made_up.device_type() == "cuda" else (2, 4)
    prompts = folder / "prompts.jsonl"
    write_text(prompts, "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in _PROMPTS))
    settings = [literal(key, str(prompts)) for key in ("generate.prompts", "data.eval")]
    settings += [f"generate.max_new_tokens={tokens}", f"eval.max_new_tokens={tokens}", f"train.epochs={steps}"]
    settings += ["features.cache=never", "optimizer.lr=1e-3", "log.every=1", "log.tensorboard=false"]
    settings += ["eval.seen=true", "draft.chain_top_k=null"]  # With ended chains, a better draft may have more loss.
    evaluation = api.train(
        api.load_config([*settings, *_path_overrides(folder), f"draft.kernels={kernels}"])
    ).evaluation
    first, *_, last = (row["loss"] for row in read_journal(folder / "run" / "metrics.jsonl"))
    if not (evaluation and evaluation["rounds"] and last < first):
        raise AssertionError(f"The loss went from {first} to {last}, and the evaluation gave {evaluation}.")
    return {"first_loss": first, "last_loss": last, "acceptance_length": evaluation["acceptance_length"]}


def _path_overrides(folder: Path) -> list[str]:
    """Saves a tiny target in the folder, and returns the overrides for a run there."""
    target = made_up.save_tiny_target(folder / "target")
    sizes = [f"draft.taps={made_up.TINY.taps}", f"draft.vocab_size={made_up.TINY.vocab_size}", "draft.depth=3"]
    return [literal("target.name", str(target)), literal("output_dir", str(folder / "run")), *sizes]


@contextmanager
def logging_into(result: dict[str, Any], folder: Path) -> Iterator[None]:
    """Copies the block's log into the result, for a run's checks, its kernels and how it reads the target."""
    text, logger = io.StringIO(), logging.getLogger("megatron_ext")
    logger.addHandler(handler := logging.StreamHandler(text))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        result["log"] = text.getvalue().replace(f"{folder}/", "").splitlines()
