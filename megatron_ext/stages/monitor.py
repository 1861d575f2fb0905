"""Holds a server's acceptance length against the card of the draft that it should serve."""

import logging
from dataclasses import replace
from typing import Any

from megatron_ext.config import Config
from megatron_ext.files import digest
from megatron_ext.refresh.expectation import Expectation, expectation_of
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Ledger
from megatron_ext.refresh.page import write_page
from megatron_ext.refresh.readings import Reading, Watch, read_server
from megatron_ext.serving.plugin.megatron_eagle_live.acceptance import FOLDER
from megatron_ext.serving.plugin.megatron_eagle_live.counters import Counts

logger = logging.getLogger(__name__)

_FEWEST_REQUESTS = 10


def monitor(config: Config) -> dict[str, Any]:
    """Returns the `outcome`, which is `agrees`, `fallen` or `too little traffic`, and the figures behind it."""
    home = Home(config.folder)
    expectation, current = expectation_of(home), home.served
    path = home.path / FOLDER / f"monitor-{digest(config.monitor.url)}.json"
    watch, reading = Watch.read(path), read_server(config.monitor)
    result = _judge(watch.add(reading, current), reading, expectation)
    try:
        watch.write(path)
        if home.ledger.exists():
            write_page(home.page, Ledger.read(home.ledger).history)
    except OSError as error:
        logger.warning("This check is not kept, so the next looks back as far, and the page stays as it is: %s", error)
    logger.info("%s", _describe(result))
    if watch.version and current and watch.version != current:
        fix = "Its log says why." if reading.has_plugin else "Restart it to serve that."
        logger.warning("The server has version %d, and version %d is current. %s", watch.version, current, fix)
    return result


def _judge(recent: Counts, reading: Reading, expectation: Expectation) -> dict[str, Any]:
    result: dict[str, Any] = {"requests": recent.requests, "rounds": recent.rounds}
    most = reading.most_draft_tokens
    if recent.requests < _FEWEST_REQUESTS or not recent.rounds or not most:
        unknown = dict.fromkeys(["num_draft_tokens", "acceptance_length", "expected", "least"])
        return {"outcome": "too little traffic", **result, **unknown}
    recent = replace(recent, drafted=recent.drafted or most * recent.rounds)  # SGLang doesn't count them.
    least = expectation.least(recent, most)
    return {
        "outcome": "fallen" if recent.acceptance_length < least else "agrees",
        **result,
        "num_draft_tokens": recent.draft_tokens,
        "acceptance_length": recent.acceptance_length,
        "expected": expectation.length(recent.draft_tokens, most),
        "least": least,
    }


def _describe(result: dict[str, Any]) -> str:
    traffic = f"{result['requests']:,} requests and {result['rounds']:,} rounds"
    if result["outcome"] == "too little traffic":
        return f"The draft has served too little traffic to judge: {traffic}."
    figures = (
        f"{result['acceptance_length']:.3f} over the last {traffic}, with {result['num_draft_tokens']:.1f} draft "
        f"tokens. The card expects {result['expected']:.3f}, and noise explains down to {result['least']:.3f}."
    )
    if result["outcome"] == "agrees":
        return f"The acceptance length agrees with the card. It is {figures}"
    return f"The acceptance length has fallen to {figures} If the traffic has changed, run refresh."
