"""`refresh` on other kinds of draft, and on other kinds of traffic."""

import json

import pytest

from tests.support.mtp import save_target_with_head
from tests.support.vision import picture, save_vision_target
from tests.support.weeks import Site, answered, calls, predictable_target

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("method", "served_as"), [("dflash", "dflash"), ("dflash2", "dflash"), ("dspark", "dspark")])
def test_a_block_drafter_goes_from_week_to_week(method, served_as, tmp_path):
    site = Site(tmp_path, predictable_target(tmp_path / "target"))
    for week, steps in ((1, 10), (2, 40)):
        site.log(week)
        assert site.refresh(f"draft={method}", f"train.max_steps={steps}")["served"] == week
    assert f'"method": "{served_as}"' in (site.home / "current" / "README.md").read_text()


def test_a_head_is_first_judged_against_the_one_that_its_target_ships_with(tmp_path):
    site = Site(tmp_path, save_target_with_head(tmp_path / "target", "deepseek_v3"))
    site.log(1)
    first = site.refresh("draft=mtp")
    assert (first["outcome"], first["source"]) == ("promoted", "target:mtp")
    site.log(2)
    second = site.refresh("draft=mtp", "train.max_steps=1")
    assert (second["served_before"], second["old"]["served"]) == (1, pytest.approx(first["new"]["candidate"]))


def test_the_calls_of_a_chat_stay_on_one_side_and_are_judged_as_one(tmp_path):
    site = Site(tmp_path, predictable_target(tmp_path / "target"))
    next_turn = [{"role": "assistant", "content": "..."}, {"role": "user", "content": "go on"}]
    for week, steps in ((1, 10), (2, 20)):
        firsts = calls(site.target, week)
        seconds = answered(site.target, [[*call["request"]["messages"], *next_turn] for call in firsts])
        site.log(week, [*firsts, *seconds])
        outcome = site.refresh(f"train.max_steps={steps}")
        assert (outcome["served"], outcome["new"]["requests"]) == (week, 2 * outcome["new"]["conversations"])

    def openings(pattern):
        return {json.loads(line)["messages"][0]["content"] for line in site.kept_text(pattern).splitlines()}

    held_out, trained = openings("*_held_out"), openings("*_answers")
    assert (len(held_out | trained), held_out & trained) == (120, set())


def test_images_outlive_their_files(tmp_path):
    site = Site(tmp_path, save_vision_target(tmp_path / "target", "qwen3_vl"))

    def week_of_images(week):
        for seed in range(30):
            (site.logs / f"{seed}.png").write_bytes(picture(100 * week + seed))
        site.log(week, [{"prompt": "what is it?", "image": f"{seed}.png", "id": week} for seed in range(30)])
        outcome = site.refresh()
        for path in site.logs.iterdir():
            path.unlink()
        return outcome

    first, second = week_of_images(1), week_of_images(2)
    assert (first["outcome"], second["calls"]["old_answers"]) == ("promoted", first["calls"]["new_prompts"])
    assert second["old"]["served"] == pytest.approx(first["new"]["candidate"])
