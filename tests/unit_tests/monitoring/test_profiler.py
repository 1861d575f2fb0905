import json

import pytest
import torch

from megatron_ext.monitoring.profiler import traced


@pytest.mark.filterwarnings("error")
def test_a_trace_is_written_without_parsing_its_events_in_python(tmp_path, monkeypatch):
    """Parsing them took a minute for a step of an 8B draft."""
    monkeypatch.setattr(torch.autograd.profiler.profile, "_parse_kineto_results", lambda *_, **__: pytest.fail())
    with traced(tmp_path / "trace.json"):
        torch.ones(3, 3) @ torch.ones(3, 3)
    assert "aten::mm" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
