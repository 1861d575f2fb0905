"""A refresh reads a logger's records as `prepare_data` does, and keeps each call's own temperature."""

import json

from tests.support.harbour import records_in
from tests.support.weeks import Site, calls, predictable_target


def as_langfuse_logs_it(call):
    observation = {"trace_id": "t", "type": "GENERATION", "model_parameters": '{"temperature": 0.25}'}
    return observation | {"input": json.dumps(call["request"]["messages"]), "output": json.dumps(call["response"])}


def test_a_refresh_learns_from_the_calls_among_spans_and_blanked_records(tmp_path):
    site = Site(tmp_path, predictable_target(tmp_path / "target"))
    generations = list(map(as_langfuse_logs_it, calls(site.target, 1)))
    spans = [records_in("langfuse.jsonl")[2] | {"id": number} for number in range(200)]
    site.log(1, [*spans, *generations, generations[0] | {"output": "redacted-by-litellm"}])
    outcome = site.refresh("train.max_steps=10")
    assert (outcome["outcome"], outcome["calls"]["broken"]) == ("promoted", 1)
    kept = [json.loads(line) for line in site.kept_text("new_*").splitlines()]
    assert [call["temperature"] for call in kept] == [0.25] * len(generations)
    assert all(call["messages"][0]["content"].startswith("week 1 ") for call in kept)
