"""A dry run of `refresh` plans what the next refresh does, and changes nothing."""

import re

import pytest
import yaml

from megatron_ext.api import UserError
from megatron_ext.refresh.wording import describe_calls
from tests.support.runs import contents, recipe
from tests.support.weeks import Site, predictable_target

pytestmark = pytest.mark.slow


def test_each_week_is_planned_as_it_then_runs(tmp_path, log):
    site = Site(tmp_path / "site", predictable_target(tmp_path / "target"))
    for week in (1, 2):
        site.log(week)
        before = site.home.exists(), contents(tmp_path)
        log.clear()
        site.refresh("dry_run=true", "train.max_steps=10")
        plan = log.text
        assert (site.home.exists(), contents(tmp_path)) == before
        outcome = site.refresh("train.max_steps=10")
        assert f"A refresh would train on {describe_calls(outcome['calls'])}." in plan
        assert "The job fits on 1 x cpu" in plan
        taken = yaml.safe_load((site.home / "versions" / f"000{week}" / "config.yaml").read_text())
        shown = re.findall(r"^ +(optimizer|train|draft)\.(\w+)=(\S+), from the rule", plan, re.MULTILINE)
        assert shown and all(taken[section][key] == yaml.safe_load(value) for section, key, value in shown)
    assert "nothing new in the logs" in recipe("refresh", *site.settings, "dry_run=true")

    site.log(3)
    before, card = contents(tmp_path), "+plan.cards.small={memory_gib:2,bandwidth_gb_s:1,bf16_tflops:1}"
    with pytest.raises(UserError, match=r"does not fit on 8 x small: .* with: plan\.gpu=h100$"):
        site.refresh("dry_run=true", "plan.gpu=small", card)
    assert contents(tmp_path) == before
