"""`megatron-eagle serve` with real vLLM."""

import signal

import pytest

from tests.support.live import served
from tests.support.weeks import predictable_target

pytestmark = pytest.mark.serving


def test_it_serves_with_no_draft_and_ends_on_a_signal(tmp_path):
    with served(predictable_target(tmp_path / "target", hidden_size=128), tmp_path / "home") as server:
        assert server.post("/v1/completions", prompt=[1, 2], max_tokens=2).json()["usage"]["completion_tokens"] == 2
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(300) == 0
