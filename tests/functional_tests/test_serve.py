"""`megatron-eagle serve` with real vLLM, and the calls that it logs. The last test kills the server that all share."""

import json
import os
import re
import resource
import signal
import stat
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_ext import api
from megatron_ext.data.config import Source
from megatron_ext.data.reading.shapes import parse
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.serving.process import PLUGIN_FOLDER
from tests.support.live import MODEL, logged_calls, served
from tests.support.quick_vllm import quick_vllm_python
from tests.support.vision import chat_of, picture, save_vision_target, url_of
from tests.support.weeks import SMALL

pytestmark = pytest.mark.serving
python = pytest.fixture(scope="module")(quick_vllm_python)

KEY = "canary-key"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
OFF = {"X-Draft-Log": "off"}
GREEDY = {"temperature": 0, "max_tokens": 9}
QUESTION = [{"role": "user", "content": "Name a fish."}]
FUNCTION = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": {}}}
IMAGE = url_of(picture(1))
STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    save_vision_target(folder / "target")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    args = [f"--api-key={KEY}", "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--skip-mm-profiling"]
    environment = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with served(folder / "target", folder / "home", args=args, environment=environment) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def news(server, folder):
    """A function that returns the calls logged since it was last called. One more call shows that all are written."""
    seen = 0

    def news():
        nonlocal seen
        last = uuid.uuid4().hex
        server.post(COMPLETIONS, prompt=last, max_tokens=1)
        server.wait_until(lambda: last in json.dumps(logged_calls(folder / "home")[-1:]))
        calls = logged_calls(folder / "home")
        new, seen = calls[seen:-1], len(calls)
        return new

    news()
    return news


def events(response):
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def returned_ids(response):
    """Returns each choice's prompt and answer, as `return_token_ids` gives them."""
    chunks, prompts, answers = events(response), {}, {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        prompts.setdefault(choice["index"], choice.get("prompt_token_ids") or chunks[0].get("prompt_token_ids"))
        answers.setdefault(choice["index"], []).extend(choice.get("token_ids") or [])
    return [(prompts[index], answers[index]) for index in sorted(answers)]


def logged_ids(calls):
    return [(call["prompt_token_ids"], choice["token_ids"]) for call in calls for choice in call["choices"]]


def trained_on(calls, folder):
    """Returns the prompt and the answer of each row that training makes of the calls, and the conversations."""
    path = folder / "calls.jsonl"
    path.write_text("".join(json.dumps(call) + "\n" for call in calls))
    conversations = [parse(record, set()) for _, record in read_sources([Source(str(path))], 10**6)]
    chat = chat_of(folder / "target")
    rows = [row for conversation in conversations for row in chat.encode(conversation).examples]
    pairs = [(row.tokens[~row.mask].tolist(), row.tokens[row.mask].tolist()) for row in rows]
    assert [chat.prompt(conversation, last=True) for conversation in conversations] == [pair[0] for pair in pairs]
    return pairs, conversations


def count(server, outcome):
    return float(
        re.search(rf'megatron_eagle:calls_total{{outcome="{outcome}"}} (\S+)', server.client.get("/metrics").text)[1]
    )


WITH_IDS = {
    "chat": (CHAT, {"messages": QUESTION}),
    "choices": (CHAT, {"messages": QUESTION, "n": 3, "temperature": 1.0, "seed": 1}),
    "tools": (CHAT, {"messages": QUESTION, "tools": [{"type": "function", "function": FUNCTION}]}),
    "image": (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]}),
    "continued": (
        CHAT,
        {
            "messages": [*QUESTION, {"role": "assistant", "content": "A"}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
    "completion": (COMPLETIONS, {"prompt": "A fish"}),
    "prompts": (COMPLETIONS, {"prompt": ["A fish", "Two fish"], "n": 2, "temperature": 1.0, "seed": 2}),
    "ids": (COMPLETIONS, {"prompt": [[5, 6, 7], [8, 9]]}),
}


@STREAMED
@pytest.mark.parametrize("name", WITH_IDS)
def test_the_logged_ids_are_those_that_the_api_returns(server, news, folder, name, stream):
    path, body = WITH_IDS[name]
    returned = returned_ids(server.post(path, **GREEDY | body, stream=stream, return_token_ids=True))
    calls = news()
    assert all(len(answer) > 1 for _, answer in returned)
    assert sorted(logged_ids(calls)) == sorted(returned)
    assert {(call["endpoint"], call["model"], call["temperature"]) for call in calls} == {
        (path, MODEL, body.get("temperature", 0))
    }
    pairs, conversations = trained_on(calls, folder)
    assert sorted(pairs) == sorted(returned)
    assert {bool(conversation.messages) for conversation in conversations} == {name not in ("continued", "ids")}


@STREAMED
def test_the_logged_ids_of_the_responses_api_are_those_that_it_returns(server, news, folder, stream):
    body = {"max_output_tokens": 9, "temperature": 0, "stream": stream, "enable_response_messages": True}
    body["tools"] = [{"type": "function", **FUNCTION}]
    returned, earlier = [], None
    for question in ("Name a fish.", "Another."):
        last = events(server.post(RESPONSES, input=question, previous_response_id=earlier, **body))[-1]
        response = last.get("response", last)
        returned.append((response["input_messages"][0]["tokens"], response["output_messages"][0]["tokens"]))
        earlier, first = response["id"], earlier
    calls = news()
    pairs, conversations = trained_on(calls, folder)
    assert logged_ids(calls) == pairs == returned
    assert [bool(conversation.messages) for conversation in conversations] == [True, False]
    assert first not in json.dumps(calls)


@STREAMED
def test_the_logged_ids_of_the_messages_api_are_those_of_the_same_chat(server, news, folder, stream):
    """This API returns no ids, but its text and its count of tokens."""
    source = {"type": "base64", "media_type": "image/png", "data": IMAGE.partition(",")[2]}
    system, asked = "Be brief.", [{"role": "user", "content": [{"type": "image", "source": source}]}]
    answer = events(server.post(MESSAGES, system=system, messages=asked, stream=stream, **GREEDY))
    chat = [{"role": "system", "content": system}, *WITH_IDS["image"][1]["messages"]]
    returned = returned_ids(server.post(CHAT, OFF, messages=chat, return_token_ids=True, **GREEDY))
    (call,) = news()
    assert logged_ids([call]) == trained_on([call], folder)[0] == returned
    blocks = [event["delta"] for event in answer if "delta" in event] if stream else answer[0]["content"]
    assert call["choices"][0]["text"] == "".join(block.get("text", "") for block in blocks)
    assert (
        len(call["choices"][0]["token_ids"]) == [one for one in answer if "usage" in one][-1]["usage"]["output_tokens"]
    )


def test_calls_at_once_keep_their_own_requests_and_opting_out(server, news):
    def ask(number):
        body = {"prompt": f"fish {number}", "stream": number % 2 == 0, "return_token_ids": True}
        return returned_ids(server.post(COMPLETIONS, OFF if number % 3 == 0 else None, **GREEDY, **body))

    with ThreadPoolExecutor(8) as pool:
        returned = {f"fish {number}": ids for number, ids in enumerate(pool.map(ask, range(30))) if number % 3}
    assert {call["request"]["prompt"]: logged_ids([call]) for call in news()} == returned


def test_a_client_that_hangs_up_aborts_its_request_and_leaves_the_answer_so_far(server, news, folder):
    body = {"model": MODEL, "prompt": "On and on", "max_tokens": 400, "ignore_eos": True, "stream": True}
    with server.client.stream("POST", COMPLETIONS, json=body) as response:
        next(response.iter_lines())
    server.wait_until(lambda: "On and on" in json.dumps(logged_calls(folder / "home")))
    ((choice,),) = [call["choices"] for call in news()]
    assert (choice["finish_reason"], 0 < len(choice["token_ids"]) < 400) == ("abort", True)


def test_a_request_that_gets_no_answer_is_not_logged(server, news):
    assert server.client.post(CHAT, json={"model": MODEL, "messages": QUESTION, "max_tokens": 10**9}).is_client_error
    assert server.client.post(CHAT, content=b"{", headers={"Content-Type": "application/json"}).is_client_error
    assert server.client.post(CHAT, json={"messages": QUESTION}, headers={"Authorization": "no"}).status_code == 401
    server.post("/v1/messages/count_tokens", messages=QUESTION)
    assert news() == []


def test_the_log_is_private_and_has_no_key_header_or_user(server, news, folder):
    private = {"user": "canary", "cache_salt": "canary", "request_id": "canary", "vllm_xargs": {"key": "canary"}}
    server.post(CHAT, {"X-Request-Id": "canary", "Cookie": "canary"}, messages=QUESTION, **GREEDY, **private)
    server.post(MESSAGES, {"X-Api-Key": "canary"}, messages=QUESTION, metadata={"user_id": "canary"}, **GREEDY)
    assert len(news()) == 2
    logs = folder / "home" / "logs"
    assert "canary" not in json.dumps(logged_calls(logs.parent))
    assert {stat.S_IMODE(path.stat().st_mode) for path in [logs, *logs.iterdir()]} == {0o700, 0o600}
    assert "only logs. Restart it when" in server.output
    assert f"http://127.0.0.1:{server.url.rpartition(':')[2]}" in server.output


def test_a_vllm_that_passes_its_outputs_another_way_is_refused(python):
    script = "from megatron_eagle_live import request_path as p; import vllm.outputs as o\n"
    script += "p.require_known_request_path(); print('known')\n"
    script += "o.CompletionOutput = lambda index, text, ids, finish_reason, stop_reason: None\n"
    script += "import megatron_eagle_live.middleware"
    environment = {"PYTHONPATH": str(PLUGIN_FOLDER), "MEGATRON_EAGLE_HOME": "home"}
    done = subprocess.run([python, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, "known" in done.stdout) == (1, True)
    assert "CompletionOutput takes no token_ids. Use vLLM 0.32" in done.stderr


def test_serving_outlasts_a_full_disk_and_refresh_reads_every_whole_record_after_a_kill(server, news, folder):
    """The limit on a file's size stands for a full disk. It cuts a write short, and then fails each."""
    home, unlimited = folder / "home", resource.RLIM_INFINITY

    def ask(number):
        return returned_ids(server.post(COMPLETIONS, prompt=f"{number} fish", return_token_ids=True, **GREEDY))

    def lose_calls(limit, calls):
        expected = count(server, "write_error") + calls
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, unlimited))
        answers = [ask(0) for _ in range(calls)]
        server.wait_until(lambda: count(server, "write_error") == expected)
        return answers

    def cut_the_next_line():
        newest = max((home / "logs").iterdir())
        answers = lose_calls(newest.stat().st_size + 100, 1)
        assert not newest.read_bytes().endswith(b"\n")
        return answers

    expected = ask(0)
    news()
    assert [*cut_the_next_line(), *lose_calls(0, 5)] == [expected] * 6
    lose_calls(unlimited, 0)
    returned = [pair for number in range(1, 30) for pair in ask(number)]
    assert logged_ids(news()) == returned
    cut_the_next_line()
    server.process.kill()
    assert server.process.wait() == -signal.SIGKILL

    settings = [f"target.name={folder / 'target'}", f"output_dir={home}", *SMALL, "train.max_steps=2"]
    calls = api.refresh(api.load_config(settings))["calls"]
    assert (calls["broken"], calls["foreign"], calls["other_models"]) == (0, 0, 0)
    kept = [json.loads(line) for path in home.glob("text/*/new_*.jsonl") for line in path.read_text().splitlines()]
    found, _ = trained_on(kept, folder)
    assert set(map(str, found)) == set(map(str, logged_ids(logged_calls(home))))
    assert api.refresh(api.load_config(settings))["outcome"] == "nothing new"
