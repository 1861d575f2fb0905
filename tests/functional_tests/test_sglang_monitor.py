"""`monitor` reads real SGLang's counters."""

from contextlib import closing

import pytest

from megatron_ext import api
from tests.support.sglang_servers import Launcher, cards_arguments
from tests.support.weeks import ANSWER_TOKENS, WELL_TRAINED, Site, calls, predictable_target

pytestmark = pytest.mark.sglang


def test_its_acceptance_is_that_of_its_answers_and_agrees_with_the_gates(tmp_path):
    site = Site(tmp_path, predictable_target(tmp_path / "target", hidden_size=128, initializer_range=0.02))
    site.log(1)
    assert site.refresh(WELL_TRAINED, "draft.window=null")["served"] == 1
    prompts = [call["response"]["prompt_token_ids"] for call in calls(site.target, 1, count=84)[60:]]
    request = {"input_ids": prompts, "sampling_params": {"temperature": 0, "max_new_tokens": ANSWER_TOKENS}}
    flags = [*cards_arguments(site.target, site.home / "current"), "--enable-metrics", "--decode-log-interval", "1"]
    with closing(Launcher(tmp_path)) as sglang, sglang.server(flags) as client:
        config = api.load_config([f"output_dir={site.home}", f"monitor.server={client.base_url}"])
        assert api.monitor(config)["outcome"] == "too little traffic"
        counted = [answer["meta_info"] for answer in client.post("/generate", json=request).raise_for_status().json()]
        accepted, rounds = (sum(one[key] for one in counted) for key in ("spec_num_correct_drafts", "spec_verify_ct"))
        result = api.monitor(config)
    assert result["outcome"] == "agrees"
    assert result["num_draft_tokens"] == int(flags[flags.index("--speculative-num-steps") + 1])
    assert result["acceptance_length"] == pytest.approx(1 + accepted / rounds)
