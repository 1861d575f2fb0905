"""A refresh that is killed at any point."""

import itertools
import json
import os
import random
import shutil
import signal
import sys

import pytest

from megatron_ext.eagle3.published import read_draft
from tests.support.ranks import fork
from tests.support.weeks import Site, predictable_target

pytestmark = pytest.mark.slow

KILLS = 50
CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod"}


def refresh(site):
    site.refresh("checkpoint.every=3")


def work_until(work, site, last_change, count_file):
    """Dies just before its `last_change`th change in the home. With none, it counts them."""
    changes = 0

    def watch(event, arguments):
        nonlocal changes
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_in_a_removed_tree = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        if event in CHANGES and not is_read and (is_in_a_removed_tree or str(site.home) in str(arguments[:2])):
            changes += 1
            if changes == last_change:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    work(site)
    count_file.write_text(str(changes))


def ends(work, site, last_change, count_file):
    process = fork(work_until, work, site, last_change, count_file)
    process.join(600)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


def history(site):
    return [outcome | {"date": None} for outcome in json.loads((site.home / "refresh.json").read_text())["history"]]


def test_current_always_loads_and_the_last_draft_is_an_unbroken_runs(tmp_path):
    target, generator, count_file = predictable_target(tmp_path / "target"), random.Random(0), tmp_path / "count"
    unbroken, killed = Site(tmp_path / "unbroken", target), Site(tmp_path / "killed", target)
    kills, week, served = 0, 0, []
    while kills < KILLS:
        week += 1
        for site in (unbroken, killed):
            site.log(week)
        assert ends(refresh, unbroken, None, count_file)
        served.append(unbroken.weights)
        changes = int(count_file.read_text())
        # Short lives creep through every phase, and a long one now and then gets past what each start does again.
        while not ends(refresh, killed, 1 + int(changes * generator.random() ** 3), count_file):
            kills += 1
            if week > 1 or (killed.home / "current").is_symlink():
                assert killed.weights in served[-2:]
                read_draft(killed.home / "current")
        assert (killed.weights, killed.kept_text(), history(killed)) == (
            served[-1],
            unbroken.kept_text(),
            history(unbroken),
        )
    assert len(set(served)) > 2
    assert not list(killed.home.rglob("*.partial"))
    print(f"{kills} kills in {week} weeks")


def test_a_rollback_that_is_killed_and_run_again_goes_back_one_version(tmp_path):
    site = Site(tmp_path / "site", predictable_target(tmp_path / "target"))
    for week, steps in ((1, 10), (2, 10), (3, 20)):
        site.log(week)
        assert site.refresh(f"train.max_steps={steps}", "refresh.keep=3")["served"] == week
    for change in itertools.count(1):
        killed = Site(shutil.copytree(site.home.parent, tmp_path / str(change), symlinks=True), site.target)
        is_unbroken = ends(Site.roll_back, killed, change, tmp_path / "count")
        if len(history(killed)) == 3:  # Otherwise it had done all its work.
            killed.roll_back()
        assert str((killed.home / "current").readlink()) == "versions/0002/draft"
        assert [(one["served_before"], one["served"]) for one in history(killed)[3:]] == [(3, 2)]
        assert "rolled back" in (killed.home / "refresh.html").read_text()
        if is_unbroken:
            break
    assert (change > 4, killed.roll_back()["served"]) == (True, 1)
