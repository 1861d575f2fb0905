"""One real vLLM, started by `serve`, follows its home. VLLM_PYTHON is its Python.

LIVE_ARGS gives it further flags, as in LIVE_ARGS="--tensor-parallel-size=2 --data-parallel-size=2".
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from megatron_ext import api
from megatron_ext.refresh.readings import read_server
from megatron_ext.refresh.served import served_days
from tests.support.live import logged_calls, served
from tests.support.proposals import cards_options, served_by_vllm
from tests.support.runs import ENVIRONMENT, train
from tests.support.swaps import DAMAGE, copy_of, point
from tests.support.weeks import ANSWER_TOKENS, WELL_TRAINED, Site, calls, predictable_target

pytestmark = pytest.mark.serving
GREEDY = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
UNLOGGED = {"X-Draft-Log": "off"}


class Running:
    """A home, and the server that follows it."""

    def __init__(self, site, server):
        self.site, self.server, self.unseen = site, server, calls(site.target, 2, count=84)[60:]
        self.config = api.load_config([f"output_dir={site.home}", f"monitor.server={server.url}"])
        self.weak, self.better = (site.home / "versions" / name / "draft" for name in ("0001", "0002"))

    def ask(self, call, headers=UNLOGGED):
        """The answer must be that of the target alone, in transformers."""
        answer = self.server.post("/v1/chat/completions", headers, messages=call["request"]["messages"], **GREEDY)
        assert answer.json()["choices"][0]["token_ids"] == call["response"]["choices"][0]["token_ids"]

    def traffic(self, rows=None, headers=UNLOGGED):
        """Returns what vLLM itself counted."""
        before, rows = self.reading().counts, rows or self.unseen
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda call: self.ask(call, headers), rows))
        self.server.wait_until(lambda: (self.reading().counts - before).requests == len(rows))
        return self.reading().counts - before

    def reading(self):
        return read_server(self.config.monitor)

    def said(self):
        return re.findall(r"\[follower\.py:\d+\] (.*)\n", self.server.output)

    def reaction_to(self, action):
        earlier = len(self.said())
        action()
        return self.server.wait_until(lambda: self.said()[earlier:])[0]

    def serve(self, draft):
        if (self.site.home / "current").resolve() != draft:
            number = int(draft.parent.name)
            assert self.reaction_to(lambda: point(self.site.home, draft)) == f"Serving version {number}."

    @contextmanager
    def under_load(self):
        """Yields a list that has an item for each answer so far."""
        stop, answered = threading.Event(), []

        def keep_asking(rows):
            for call in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(rows)):
                answered.append(self.ask(call))

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_asking, self.unseen[number::4]) for number in range(4)]
            try:
                yield answered
            finally:
                stop.set()
                for client in clients:
                    client.result()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """The server starts with a weak draft, and `refresh` promotes a better one from the calls that it logged."""
    folder = tmp_path_factory.mktemp("swap")
    site = Site(folder, predictable_target(folder / "target", hidden_size=128, initializer_range=0.02))
    site.log(1)
    weak = train(
        *site.settings, "data.held_out=0", "train.max_steps=6", "draft.vocab_size=200", f"output_dir={folder / 'run'}"
    )
    start = [f"draft.path={weak.draft}", "eval.num_draft_tokens=3"]
    with served(site.target, site.home, *start, args=os.environ.get("LIVE_ARGS", "").split()) as server:
        running = Running(site, server)
        assert server.wait_until(running.said)[0].startswith("Serving version 1, and following")
        running.at_first = running.traffic()
        running.traffic(calls(site.target, 2), headers=None)
        server.wait_until(lambda: len(logged_calls(site.home)) == 60)
        config = api.load_config([*(one for one in site.settings if not one.startswith("data.train=")), WELL_TRAINED])
        assert running.reaction_to(lambda: api.refresh(config)) == "Serving version 2."
        running.after_refresh = running.traffic()
        running.after_rollback = running.reaction_to(site.roll_back), running.traffic()
        yield running


def test_with_no_restart_acceptance_rises_to_that_of_a_cold_start(running):
    prompts = [call["response"]["prompt_token_ids"] for call in running.unseen]
    job = {"target": str(running.site.target), "draft": str(running.better), "method": "eagle3", "prompts": prompts}
    job |= {"num_draft_tokens": 3, "max_new_tokens": ANSWER_TOKENS}
    (cold,) = served_by_vllm([job | {"options": cards_options(running.better)}])
    weak, swapped = running.at_first.acceptance_length, running.after_refresh.acceptance_length
    print(f"weak {weak:.4f}, swapped in {swapped:.4f}, cold start {cold['acceptance_length']:.4f}")
    assert swapped == pytest.approx(cold["acceptance_length"], rel=0.02)
    assert swapped > 1.1 * weak


def test_a_rollback_brings_the_first_drafts_acceptance_back(running):
    assert running.after_rollback == ("Serving version 1.", running.at_first)


def test_fifty_swaps_under_load_fail_no_request_and_change_no_answer(running):
    home, good = running.site.home, itertools.cycle([running.better, running.weak])
    running.serve(running.weak)
    with running.under_load() as answered:
        for number, (damage, reason, remedy) in enumerate(DAMAGE.values(), 100):
            for draft in itertools.islice(good, 3):
                running.serve(draft)
            damage(bad := copy_of(running.better, number))
            said = running.reaction_to(lambda bad=bad: point(home, bad))
            assert said.startswith(f"Refused version {number}") and reason in said
            assert ("A restart is needed" in said) == (remedy == "restart")
            assert running.reading().version == int(draft.parent.name)
    print(f"{4 * len(DAMAGE)} swaps, {len(DAMAGE)} of them refused, and {len(answered)} answers")
    assert 4 * len(DAMAGE) >= 50 and len(answered) >= 8
    assert (draft, running.traffic()) == (running.better, running.after_refresh)


def test_the_draft_goes_on_while_current_is_withdrawn_or_gone(running):
    current, withdrawn = running.site.home / "current", running.site.home / "withdrawn"
    running.serve(copy := copy_of(running.better, 200))
    assert "was withdrawn" in running.reaction_to(lambda: current.rename(withdrawn))
    assert "draft_is_current 0" in running.server.client.get("/metrics").text
    assert running.reaction_to(lambda: withdrawn.rename(current)) == "Serving version 200."
    assert "leads nowhere" in running.reaction_to(lambda: copy.rename(copy.with_name("gone")))
    assert running.traffic() == running.after_refresh
    running.serve(running.weak)


def test_monitor_judges_only_the_traffic_since_a_swap_and_the_page_shows_it(running):
    running.serve(running.weak)
    running.traffic()
    running.serve(running.better)
    assert api.monitor(running.config)["outcome"] == "too little traffic"
    counts, result = running.traffic(), api.monitor(running.config)
    assert (result["outcome"], result["acceptance_length"]) == ("agrees", counts.acceptance_length)

    stale = copy_of(running.better, 300)  # It is worse than its card says.
    shutil.copyfile(running.weak / "model.safetensors", stale / "model.safetensors")
    running.serve(stale)
    running.traffic()
    command = [sys.executable, "-m", "megatron_ext.recipes.monitor", f"output_dir={running.site.home}"]
    done = subprocess.run([*command, f"monitor.server={running.server.url}"], env=ENVIRONMENT, capture_output=True)
    assert (done.returncode, b"has fallen" in done.stderr) == (3, True), done.stderr

    days, _ = served_days(running.site.home)
    assert sum(one.requests for one in days.totals.values()) >= running.reading().at_swap.requests > 100
    assert "These are the engines' own counters" in (running.site.home / "refresh.html").read_text()
