"""Serves the target with and without a draft, in turn, and times both."""

import itertools
import logging
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_ext.backends.engines import Engines
from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.evaluation.answers import within_context
from megatron_ext.evaluation.measurements import Subject, measurements_of, store, write_report
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.evaluation.speedup import describe_speedup, recommend
from megatron_ext.evaluation.subjects import draft_to_measure, resolve_answer_length
from megatron_ext.evaluation.unseen import header, unseen_prompts
from megatron_ext.generation.sampling import request_fields
from megatron_ext.methods import method_of_folder
from megatron_ext.monitoring.spending import Spending
from megatron_ext.parallel.world import Poll
from megatron_ext.pipeline.exporting import model_card
from megatron_ext.publishing.launch_lines import cache_flags
from megatron_ext.refresh.traffic import logged_requests
from megatron_ext.run.drafts import draft_folder
from megatron_ext.run.folder import CARD, REPORT, SPEEDUP, RunFolder
from megatron_ext.run.record import newest_record
from megatron_ext.run.session import Session
from megatron_ext.serving.clock import Request, Timing, time_answers
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.served import ServedTarget

logger = logging.getLogger(__name__)


def measure_speedup(session: Session) -> dict[str, Any]:
    """Returns what it writes to `speedup.json`."""
    config, world = session.config, session.world
    require(
        world.size in (1, config.engine.tensor_parallel),
        f"measure_speedup times one engine, and {world.size} ranks would start several. Run it as one process.",
    )
    session.claim("measure_speedup", SPEEDUP, REPORT)
    Engines(session).check(needs_states=False)
    name = draft_to_measure(session)
    session = resolve_answer_length(session, name)
    config, engines = session.config, Engines(session)
    selection, requests = _requests(session, name)
    folder, about = draft_folder(session, name), header(session, name, selection)
    method = method_of_folder(folder)
    speculation = {"method": method.served_as, "model": str(folder.absolute())}
    window = getattr(method.read_spec(folder, session.files.layer_count), "window", None)
    caching = "--enable-prefix-caching" if config.speedup.as_logged else "--no-enable-prefix-caching"
    flags = [caching, f"--max-num-seqs={max(config.speedup.concurrencies)}"]
    flags += cache_flags(ServedTarget.of(session.files), window)  # The card's line has them.
    if any(prompt.images for prompt in selection.prompts):  # A repeated image is then encoded as a new one is.
        flags.append("--mm-processor-cache-gb=0")
    timings, longest = {}, max(len(prompt.tokens) for prompt in selection.prompts)
    for count in dict.fromkeys([0, *config.speedup.chain_lengths]):
        logger.info("Timing %s.", f"{count} draft tokens" if count else "the target alone")
        settings = speculation | {"num_speculative_tokens": count} if count else None
        with engines.started(speculation=settings, flags=flags, longest_prompt=longest) as url:
            timings[count] = world.by_leader(partial(_time_engine, session, url, requests))
    rows = [
        _row(concurrency, count, runs, timings[0][concurrency])
        for concurrency in timings[0]
        for count, runs in ((count, found[concurrency]) for count, found in timings.items())
    ]
    speedup = {
        **about,
        "device": _device_name(session),
        "concurrency": config.plan.concurrency,
        "max_new_tokens": config.eval.max_new_tokens,
        "repeats": config.speedup.repeats,
        "as_logged": config.speedup.as_logged,
        "temperatures": sorted({request.settings["temperature"] for request in requests}),
        "rows": rows,
        "recommended": recommend(rows),
    }
    logger.info("%s", describe_speedup(speedup))
    session.shared(Spending).note()
    world.by_leader(lambda _: _publish(config, speedup, folder))
    return speedup


def _publish(config: Config, speedup: dict[str, Any], draft: Path) -> None:
    """Stores the figures, and updates the report and the card. An edited card, or another run's, is left as it is."""
    folder = RunFolder(config.folder)
    if not store(folder, SPEEDUP, speedup):
        return
    measured = measurements_of(Subject(speedup["draft_digest"], speedup["target_digest"]), folder)
    record = newest_record(folder)
    if not record or record.target_digest != speedup["target_digest"] or folder.draft.resolve() != draft.resolve():
        write_report(folder, measured)
        return
    card = model_card(config, record, measured)
    write_report(folder, measured, card)
    if folder.wrote(CARD):
        folder.write(CARD, card.with_new_advice((folder / CARD).read_text(encoding="utf-8")))
        card.log_command(folder.draft)


def _requests(session: Session, draft: str) -> tuple[Selection, list[Request]]:
    config = session.config
    if config.speedup.as_logged:
        selection, temperatures = logged_requests(session, draft)
        require(
            session.world.device.type != "cpu" or not any(temperatures),
            f"The logs have requests at temperature {max(temperatures):g}, and with a draft vLLM's CPU build samples "
            "from the wrong distribution. Measure on a GPU, or remove speedup.as_logged to time greedy answers.",
        )
    else:
        selection = unseen_prompts(session, draft)
        temperatures = [0.0] * len(selection.prompts)
    samplings = [Sampling(config.eval.max_new_tokens, session.stop_ids, temperature) for temperature in temperatures]
    return selection, [
        Request(
            EnginePrompt.of(prompt.tokens, prompt.images, session.chat.images),
            request_fields(within_context(session, prompt, sampling)) | {"seed": seed},
        )
        for seed, (prompt, sampling) in enumerate(zip(selection.prompts, samplings, strict=True))
    ]


def _time_engine(session: Session, url: str, requests: Sequence[Request], poll: Poll) -> dict[int, list[Timing]]:
    """Returns each concurrency's timings.

    The repeats alternate, so that a drift in the machine's speed shows as spread.
    """
    config, timeout_s = session.config.speedup, session.config.generate.timeout_s
    runs: dict[int, list[Timing]] = {concurrency: [] for concurrency in config.concurrencies}
    for concurrency in runs:  # Kernels are compiled for each size of batch.
        first = itertools.islice(itertools.cycle(requests), concurrency)
        time_answers(url, [request.with_settings(max_tokens=8) for request in first], concurrency, timeout_s)
    for repeat, concurrency in itertools.product(range(config.repeats), runs):
        poll()
        count = concurrency * config.waves
        if config.as_logged:
            warm_up, asked = _in_a_fresh_cache(requests, count, f"{repeat}-{concurrency}")
            time_answers(url, warm_up, 1, timeout_s)
        else:
            asked = [requests[index * len(requests) // count] for index in range(count)]
        runs[concurrency].append(time_answers(url, asked, concurrency, timeout_s))
    return runs


def _in_a_fresh_cache(requests: Sequence[Request], count: int, salt: str) -> tuple[list[Request], list[Request]]:
    """Returns requests that warm the prefix cache, as earlier traffic does with a system prompt, and `count` to time.

    vLLM shares a prefix only under one salt. So no request finds there what an earlier sending of it left.
    """
    *timed, earlier = requests
    require(timed, "The logs have only one unseen request to time. Give more of them.")
    laps = [divmod(index, len(timed)) for index in range(count)]
    warm_up = [earlier.with_settings(max_tokens=1, cache_salt=f"{salt}-{lap}") for lap in range(laps[-1][0] + 1)]
    return warm_up, [timed[place].with_settings(cache_salt=f"{salt}-{lap}") for lap, place in laps]


def _row(concurrency: int, count: int, runs: Sequence[Timing], plain: Sequence[Timing]) -> dict[str, Any]:
    rates, rounds = [run.tokens_per_s for run in runs], sum(run.rounds for run in runs)
    same = [found == expected for found, expected in zip(runs[0].answers, plain[0].answers, strict=True)]
    return {
        "concurrency": concurrency,
        "num_draft_tokens": count,
        "prompts": len(same),
        "tokens_per_s": statistics.median(rates),
        "tokens_per_s_range": [min(rates), max(rates)],
        "ratio": statistics.median(rates) / statistics.median(run.tokens_per_s for run in plain),
        "acceptance_length": 1 + sum(run.accepted for run in runs) / rounds if rounds else None,
        "same_text": all(same),
        "same_answers": sum(same),
    }


def _device_name(session: Session) -> str:
    device = session.world.device
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{session.config.engine.tensor_parallel} x {kind}"
