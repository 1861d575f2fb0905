"""From prompts to an export, with and without capturing features in generation: each stage's time."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from megatron_ext import api

_STAGES: dict[str, Callable[[api.Config], object]] = {
    "generate": api.generate,
    "cache_features": api.cache_features,
    "train and export": api.train,
}


def compare(overrides: list[str], scratch: Path) -> None:
    """The target answers the prompts of `data.train` anew. Each stage is a recipe of its own, as in a chain of jobs."""
    config = api.load_config(overrides)
    common = [*overrides, "data.train=null", f"generate.prompts={config.data.train}", "features.cache=always"]
    common += ["data.held_out=0"]
    print(f"From the prompts of {config.data.train}, in {'vLLM' if config.engine.python else 'transformers'}:")
    totals = []
    for capture in ("true", "false"):
        settings = [*common, f"features.capture={capture}", f"output_dir={scratch / capture}"]
        seconds = {name: _seconds(stage, [*settings, "data.eval=null"]) for name, stage in _STAGES.items()}
        totals.append(sum(seconds.values()))
        times = ", ".join(f"{name} {taken:.0f} s" for name, taken in seconds.items())
        print(f"  features.capture={capture}: {times}; {totals[-1]:.0f} s in all", flush=True)
        if config.data.eval:
            report = api.evaluate(api.load_config(settings))
            print(f"    acceptance {report['acceptance_length']:.3f} with {report['num_draft_tokens']} draft tokens")
    print(f"  with capture it takes {totals[0] / totals[1]:.2f} of the time")
    kept = shutil.copytree(scratch / "true" / "draft", config.folder / "pipeline-draft", dirs_exist_ok=True)
    print(f"  its draft is kept for measure_speedup: eval.draft={kept}")


def _seconds(stage: Callable[[api.Config], object], settings: list[str]) -> float:
    config, started = api.load_config(settings), time.perf_counter()
    stage(config)
    return time.perf_counter() - started
