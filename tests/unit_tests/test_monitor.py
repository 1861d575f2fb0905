"""`monitor`, against servers that give the engines' metrics through prometheus_client."""

import json
import re
import shutil
import threading
from datetime import date
from http.server import HTTPServer
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, MetricsHandler

from megatron_ext import api
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.refresh.expectation import Chain, Expectation, expectation_of
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Ledger
from megatron_ext.refresh.page import write_page
from megatron_ext.refresh.readings import RECENT_REQUESTS, Reading, Watch
from megatron_ext.refresh.served import served_days
from megatron_ext.serving.plugin.megatron_eagle_live.acceptance import Days
from megatron_ext.serving.plugin.megatron_eagle_live.counters import Counts
from tests.support.swaps import copy_of, point

STORED = Path(__file__).parents[1] / "stored"
COPY = {"symlinks": True, "copy_function": shutil.copyfile, "dirs_exist_ok": True}


@pytest.fixture
def home(tmp_path):
    """Its version 1 accepts 2.5 with 3 draft tokens."""
    home = shutil.copytree(STORED / "v2_refresh" / "home", tmp_path / "home", **COPY)
    lengths = {1: 1.7, 2: 2.2, 3: 2.5}
    rows = [{"num_draft_tokens": count, "acceptance_length": length} for count, length in lengths.items()]
    rows = [row | {"rounds": 9000, "prompts": 100, "interval": [0, 0.2]} for row in rows]
    (home / "versions" / "0001" / "acceptance.json").write_text(json.dumps({"version": 1, "by_chain_length": rows}))
    return home


class Vllm:
    """It has two data-parallel engines, and 3 draft tokens."""

    def __init__(self, registry):
        names = [
            "request_success",
            *(f"spec_decode_num_{one}" for one in ("drafts", "draft_tokens", "accepted_tokens")),
        ]
        self.counters = [Counter(f"vllm:{name}", "", ["engine"], registry=registry) for name in names]
        by_position = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "", ["engine", "position"], registry=registry
        )
        for engine, position in np.ndindex(2, 3):
            by_position.labels(engine, position)
        self.serves(0, 1)

    def serves(self, requests, length, draft_tokens=3):
        for counter, each in zip(self.counters, [1, 100, 100 * draft_tokens, round(100 * (length - 1))], strict=True):
            for engine in range(2):
                counter.labels(engine).inc(each * requests // 2)


@pytest.fixture
def server(home):
    registry = CollectorRegistry()
    with HTTPServer(("127.0.0.1", 0), MetricsHandler.factory(registry)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        settings = [f"output_dir={home}", f"monitor.server=http://127.0.0.1:{server.server_port}/v1"]
        server.registry, server.check = registry, lambda: api.monitor(api.load_config(settings))
        yield server
        server.shutdown()


def test_a_fall_is_not_hidden_by_earlier_traffic_and_stays_found_until_it_ends(server):
    vllm, found = Vllm(server.registry), []
    for requests, length in [(4, 1.0), (100_000, 2.5), (200, 2.0), (0, 1), (10, 2.5), (200, 2.45)]:
        vllm.serves(requests, length)
        found.append(server.check()["outcome"])
    assert found == ["too little traffic", "agrees", "fallen", "fallen", "fallen", "agrees"]


@pytest.mark.parametrize(("length", "outcome"), [(1.7, "agrees"), (1.3, "fallen")])
def test_fewer_draft_tokens_under_load_are_no_fall(server, length, outcome):
    vllm = Vllm(server.registry)
    vllm.serves(300, length, draft_tokens=1)
    vllm.serves(100, 2.5)
    result = server.check()
    assert (result["outcome"], result["num_draft_tokens"]) == (outcome, 1.5)
    assert result["expected"] == pytest.approx(0.75 * 1.7 + 0.25 * 2.5)


def test_a_server_without_the_plugin_is_recorded_once_and_shown_beside_the_gate(server, home):
    Vllm(server.registry).serves(20, 2.25)
    server.check(), server.check()
    (((_, version), counts),) = served_days(home)[0].totals.items()
    assert (version, counts) == (1, Counts(20, 2000, 6000, 2500))
    gate = json.loads((home / "refresh.json").read_text())["history"][-1]["new"]
    assert re.search(rf"<td>2\.250\s*<td>{gate['candidate']:.3f}", (home / "refresh.html").read_text())


def test_a_server_that_was_not_restarted_after_a_promotion_is_told_so(server, home, log):
    Vllm(server.registry).serves(20, 2.5)
    server.check()
    point(home, copy_of(home / "versions" / "0001" / "draft", 2))
    server.check()
    assert "The server has version 1, and version 2 is current. Restart it" in log.text


def test_a_restart_and_a_swap_each_begin_the_traffic_anew():
    def traffic(requests):
        return Counts(requests, 10 * requests, 30 * requests, 15 * requests)

    watch = Watch()
    assert watch.add(Reading(traffic(500), 3, started=1.0), current=1) == traffic(500)
    assert (watch.add(Reading(traffic(510), 3, started=1.0), current=2), watch.version) == (traffic(510), 1)
    assert (watch.add(Reading(traffic(900), 3, started=2.0), current=2), watch.version) == (traffic(900), 2)
    assert watch.add(Reading(traffic(7), 3, started=2.0), current=2) == traffic(7)
    assert watch.add(Reading(traffic(50), 3, 2.0, True, 3, at_swap=traffic(30)), current=3) == traffic(20)
    for requests in np.repeat(range(50, 900), 2):
        watch.add(Reading(traffic(requests), 3, 2.0, True, 3, at_swap=traffic(30)), current=3)
    assert len(watch.earlier) == RECENT_REQUESTS + 1


def test_correlated_rounds_raise_few_false_alarms_and_a_fall_of_a_fifth_is_found():
    """Each request has its own rate and length, so its rounds are not independent."""
    random = np.random.default_rng(0)

    def requests(count, scale=1.0):
        rates, lengths = scale * random.beta(4, 2.5, count), random.integers(10, 150, count)
        return [
            (random.geometric(1 - rate, size) - 1).clip(max=3).tolist()
            for rate, size in zip(rates, lengths, strict=True)
        ]

    def has_fallen(expectation, rounds):
        every = np.concatenate(rounds)
        counts = Counts(len(rounds), len(every), 3 * len(every), every.sum())
        return counts.acceptance_length < expectation.least(counts, 3)

    cards = [Expectation([Chain.of_row(tally_prompts(requests(128), 3))]) for _ in range(20)]
    assert sum(has_fallen(card, requests(count)) for card in cards for count in [10, 30, 200] * 5) <= 3
    assert sum(has_fallen(card, requests(200, scale=0.75)) for card in cards) >= 19


def test_no_mixture_of_chains_accepts_less_than_is_expected():
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = 1 + random.uniform(0.2, 1, 8).cumprod().cumsum()
        measured, most = sorted(random.choice(8, random.integers(1, 4), replace=False)), random.integers(1, 9)
        card = Expectation([Chain(place + 1, lengths[place], 50) for place in measured])
        shares = random.dirichlet(np.full(most, 0.3))
        assert card.length(shares @ np.arange(1, most + 1), most) <= shares @ lengths[:most] + 1e-9


def test_an_earlier_releases_version_and_a_runs_draft_have_cards_too(tmp_path):
    home = Home(STORED / "v2_refresh" / "home")
    gate = json.loads(home.ledger.read_text())["history"][-1]["new"]
    assert expectation_of(home).length(3, 3) == gate["candidate"]
    run = shutil.copytree(STORED / "v2_run", tmp_path / "run", **COPY)
    assert [chain.draft_tokens for chain in expectation_of(Home(run)).chains] == [1, 2, 3]
    (run / "draft" / "model.safetensors").write_bytes(b"another draft")
    with pytest.raises(api.UserError, match="never measured"):
        expectation_of(Home(run))


def test_stored_records_open_and_a_damaged_one_is_named_on_the_page(server, home):
    shutil.copytree(STORED / "v1_served", home, **COPY)
    stored = served_days(home)[0].totals
    assert {version for _, version in stored} >= {1, 2} and all(one.acceptance_length > 1 for one in stored.values())
    assert [chain.draft_tokens for chain in expectation_of(Home(home)).chains] == [1, 2, 3]
    assert Watch.read(next(home.glob("served/monitor-*"))).earlier
    (home / "served" / "<cut>.json").write_text('{"version": 1}')
    Vllm(server.registry)
    server.check()
    page = (home / "refresh.html").read_text()
    assert "are left out: &lt;cut&gt;.json" in page
    assert all(f"<td>{one.acceptance_length:.3f}" in page for one in stored.values())


def test_the_chart_of_several_servers_days_has_dates(home):
    for server, day in [("a", 27), ("b", 27), ("b", 31)]:
        days = Days()
        days.add(Counts(1, 10, 30, 10 if server == "a" else 20), 1, date(2031, 1, day))
        days.write(home / "served" / f"{server}{day}.json")
    write_page(home / "refresh.html", Ledger.read(home / "refresh.json").history)
    page = (home / "refresh.html").read_text()
    assert re.findall(r">Jan (\d+)<", page) == ["27", "28", "29", "30", "31"]
    assert re.search(r"2031-01-27<td>1<td>2\s*<td>3\.0<td>2\.500", page)


def test_each_mistake_is_named(server, home):
    with pytest.raises(api.UserError, match=r"monitor\.server is not set"):
        api.monitor(api.load_config([f"output_dir={home}"]))
    with pytest.raises(api.UserError, match="must be a URL"):
        api.load_config(["monitor.server=127.0.0.1"])
    Gauge("vllm:num_requests_running", "", registry=server.registry)
    with pytest.raises(api.UserError, match="counts no speculative decoding"):
        server.check()
    server.RequestHandlerClass.do_GET = lambda handler: handler.send_error(404)
    with pytest.raises(api.UserError, match=r"HTTP 404.*--enable-metrics"):
        server.check()
    (home / "current").rename(home / "withdrawn")
    with pytest.raises(api.UserError, match="withdrawn"):
        server.check()
