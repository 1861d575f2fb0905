"""Times `train`, `evaluate` and `generate` as users run them, with every setting at its default."""

import gc
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml

from megatron_ext import api
from megatron_ext.files import read_journal
from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.jobs import logging_into
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.workload import WORKLOADS, chains_going_on
from megatron_ext.parallel import mcore
from megatron_ext.recipes.overrides import literal
from megatron_ext.run.drafts import published_spec
from megatron_ext.run.session import open_session
from megatron_ext.stages import run
from megatron_ext.stages.evaluate import evaluate
from megatron_ext.target.decoding import Scheduler
from megatron_ext.training.preemption import StopRequest
from megatron_ext.training.saver import Saver

LONG_RUNS = {
    "eagle3": ["draft=eagle3", "train.max_steps=5750"],
    "dspark": ["draft=dspark", "train.max_steps=11500", "train.global_batch_size=24"],
}
"""Each run is planned for about 300 million answer tokens, so that the defaults give a full-size draft."""
_WARM_UP_STEPS, _TIMED_STEPS = 4, 4
_SHOWN_SETTINGS = {
    "target": ["fp8"],
    "train": ["global_batch_size", "micro_batch_tokens"],
    "draft": ["kernels", "chunk_rows", "depth", "chain_top_k", "layers", "intermediate_size", "vocab_size", "window"],
}
_ENDING_S = 10


def prepare(journal: Journal) -> None:
    device = made_up.device_type()
    if device == "cuda":
        with journal.step("process groups") as result:
            result["gb"] = round(_bytes_of_process_groups() / 1e9, 2)
    else:
        journal.skip("process groups", "there is no GPU whose memory they could take")
    with journal.step("write"):
        WORKLOADS[device].write_in(journal.scratch, device)


def _bytes_of_process_groups() -> int:
    """Returns the GPU memory that joining the ranks and setting up megatron-core take outside torch's allocator."""

    def spare() -> int:
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    torch.zeros(1, device="cuda")  # The context is not counted.
    before = spare()
    with open_session(api.Config()) as session:
        mcore.prepare(session.world)
        return before - spare()


def time_eagle3(journal: Journal) -> None:
    with journal.step("train") as result, logging_into(result, journal.scratch):
        result.update(_train(journal))
    gc.collect()  # The wrappers' hooks hold the optimizer's memory in a cycle.
    with journal.step("evaluate") as result, logging_into(result, journal.scratch):
        result.update(_evaluate(journal, str(api.export(api.load_config(_path_overrides(journal))))))


def time_dspark(journal: Journal) -> None:
    # Nothing would read its checkpoint, which has 13 GB.
    with journal.step("train") as result, logging_into(result, journal.scratch), patch.object(Saver, "begin"):
        result.update(_train(journal))


def _train(journal: Journal) -> dict[str, Any]:
    """Trains for two log intervals. One step of the first is traced, and the second is timed."""
    folder, on_gpu = journal.scratch / journal.part, made_up.device_type() == "cuda"
    warm_up, timed = (_WARM_UP_STEPS, _TIMED_STEPS) if on_gpu else (2, 1)
    settings = [*LONG_RUNS[journal.part], *_path_overrides(journal), f"train.exit_after_steps={warm_up + timed}"]
    settings += [f"log.every={warm_up}", f"log.profile_steps=[{warm_up - 1}]"]
    settings += [] if on_gpu else ["train.global_batch_size=4", "draft.layers=1"]
    with chains_going_on():
        api.train(api.load_config(settings))
    _, row = read_journal(folder / "metrics.jsonl")
    (rank,), resolved = row["ranks"], yaml.safe_load((folder / "config.yaml").read_text())
    return {
        "tokens_per_s": round(row["all_tokens_per_s"]),
        "tokens_a_step": row["all_tokens"] // timed,
        "seconds_a_step": {name: round(rank[name] / timed, 3) for name in rank if name not in ("host", "tflops")},
        **count_in_trace(folder / "traces" / f"step-{warm_up - 1}-rank-0.json"),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1) if on_gpu else None,
        "settings": {
            f"{part}.{key}": resolved[part].get(key) for part, keys in _SHOWN_SETTINGS.items() for key in keys
        },
    }


def count_in_trace(path: Path) -> dict[str, Any]:
    """Counts a trace's launches (kernels, copies and fills on the GPU) and its host syncs."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("ph") == "X"]
    launches = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    waits = sum("Synchronize" in event["name"] for event in events if event.get("cat") == "cuda_runtime")
    return {"launches": len(launches), "waits": waits, "busy_s": round(sum(one["dur"] for one in launches) / 1e6, 3)}


def _evaluate(journal: Journal, draft: str) -> dict[str, Any]:
    """Times an evaluation. The target is loaded beforehand, as it is when `train` evaluates."""
    with open_session(api.load_config(_path_overrides(journal))) as session:
        backend: Any = session.backend.reader
        backend.target(published_spec(session, draft).taps)
        started = time.perf_counter()
        found = evaluate(session)
        seconds = time.perf_counter() - started
    facts = {key: found[key] for key in ("prompts", "max_new_tokens", "acceptance_length")}
    return {"evaluating_s": round(seconds, 1), **facts}


def time_generation(journal: Journal) -> None:
    """Times `generate`. The whole job takes minutes, so it is stopped when this part's time is up."""
    workload, stop = WORKLOADS[made_up.device_type()], StopRequest()
    stop.stop_at = time.time() + journal.seconds_left() - _ENDING_S
    settings = [
        *_path_overrides(journal, data=False),
        literal("generate.prompts", str(journal.scratch / "prompts.jsonl")),
    ]
    config = api.load_config([*settings, f"generate.max_new_tokens={workload.answer_tokens[1]}"])
    with journal.step("generate") as result, logging_into(result, journal.scratch):
        watched = _WatchedDecoder(workload.answer_lengths())
        with patch.object(Scheduler, "run", watched.wrap(Scheduler.run)), suppress(api.Interrupted):
            run("generate", config, stop)
        result.update(watched.figures())


class _WatchedDecoder:
    """Records the last decoder that runs. The earlier ones are start-up checks."""

    def __init__(self, lengths: list[int]) -> None:
        self._expected, self._decoder = lengths, None
        self._answers: list[Any] = []
        self._seconds = 0.0

    def wrap(self, run_decoder: Any) -> Any:
        def watched(decoder: Any, requests: Any) -> Iterator[Any]:
            self._decoder, self._answers, started = decoder, [], time.perf_counter()
            try:
                for answer in run_decoder(decoder, requests):
                    self._answers.append(answer)
                    yield answer
            finally:
                self._seconds = time.perf_counter() - started

        return watched

    def figures(self) -> dict[str, Any]:
        """Returns the decoder's figures.

        It raises if an answer didn't count down, since a wrong decoder's speed is moot.
        """
        decoder: Any = self._decoder
        if not self._answers:
            raise AssertionError("No answer ended in this part's time. Give the report more --minutes.")
        for answer in self._answers:
            if answer.tokens != list(reversed(range(self._expected[answer.request.index]))):
                raise AssertionError(f"Answer {answer.request.index} did not count down: {answer.tokens[:20]}")
        return {
            "tokens_per_s": round(decoder.used_slots / self._seconds),
            "slots_in_use": round(decoder.occupancy, 3),
            "answers": len(self._answers),
            "of_answers": len(self._expected),
            "decoding_s": round(self._seconds, 1),
            "steps": decoder.steps,
            "preemptions": decoder.preemptions,
        }


def _path_overrides(journal: Journal, data: bool = True) -> list[str]:
    """Returns the overrides for this part's paths. All parts share a cache, so the target's files are hashed once."""
    scratch = journal.scratch
    paths = {"target.name": "target", "output_dir": journal.part, "data.cache_dir": "cache"}
    paths |= {"data.train": "train.jsonl", "data.eval": "eval.jsonl"} if data else {}
    return [literal(key, str(scratch / name)) for key, name in paths.items()]
