"""vLLM as the judge of our prompts' tokens, and of local generation. VLLM_PYTHON is the Python of any install of it."""

import os
import re

import httpx
import pytest

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import MODEL_NAME, EngineProcess, Launch
from tests.support import real_templates
from tests.support.memorised import generated_rows, letter_by_letter, save_memorising_target, trained_answers
from tests.support.real_templates import (
    FOLDER,
    NAMES,
    OFF,
    QUOTE_ARGUMENTS,
    TOOLS,
    assistant,
    call,
    result,
    tokenizer_for,
    user,
)
from tests.support.targets import write_lines

pytestmark = pytest.mark.serving

ASKED, ANSWER = user("Is 91 prime?"), "<think>\nTry 7.\n</think>\n\nNo."
PARTS = [{"type": "text", "text": text} for text in ("a", "", "b")]
SYSTEM, DEVELOPER = ({"role": role, "content": f"The {role} says."} for role in ("system", "developer"))
UNORDERED_TOOL = {"function": {"parameters": TOOLS[0]["function"]["parameters"], "name": "add"}, "type": "function"}
REQUESTS = {
    "plain": {"messages": [ASKED]},
    "system": {"messages": [SYSTEM, ASKED], **OFF},
    "developer": {"messages": [DEVELOPER, ASKED]},
    "system and developer": {"messages": [SYSTEM, DEVELOPER, ASKED]},
    "parts": {"messages": [SYSTEM | {"content": PARTS}, user(PARTS), assistant(PARTS), user(PARTS)]},
    "reasoning": {"messages": [ASKED, assistant("No.", "Try 7."), user("And 97?")], **real_templates.ON},
    "inline reasoning": {"messages": [ASKED, assistant(ANSWER), user("And 97?")]},
    "effort": {"messages": [ASKED], "reasoning_effort": "high"},
    "no effort": {"messages": [ASKED], "reasoning_effort": "none"},
    "tool result": {"messages": [ASKED, call("Add."), result()], "tools": TOOLS},
    "empty content": {"messages": [ASKED, call() | {"content": ""}, result() | {"content": PARTS}], "tools": TOOLS},
    "tool with gaps": {"messages": [ASKED], "tools": [UNORDERED_TOOL]},
}
# These get a message's reasoning only from a server whose transformers copies it to `thinking`, as 5.27 does.
READ_ONLY_THINKING = ("gptoss", "lfm2_2_5", "lfm2_2_5_vl_v2")
SMALL = "--dtype float32 --enforce-eager --max-model-len 8192 --max-num-seqs 4 --max-num-batched-tokens 1024"
SMALL += f" --kv-cache-memory-bytes {128 << 20} --gpu-memory-utilization 0.1"
FOR_TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """It has memorised one answer, and writes noise after any other prompt."""
    prompt = real_templates.served_prompt("qwen3", {"messages": [ASKED]}, 1)
    answer = letter_by_letter(tokenizer_for("qwen3"), ANSWER + "<|im_end|>")
    return save_memorising_target(
        tmp_path_factory.mktemp("target"), "qwen3", [(prompt, answer)], repetition_penalty=1.3
    )


@pytest.fixture(scope="module")
def vllm(target, tmp_path_factory):
    python = os.environ.get("VLLM_PYTHON")
    assert python, "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    flags = [
        str(target),
        *f"{SMALL} {FOR_TOOLS} --reasoning-parser qwen3 --trust-request-chat-template".split(),
    ]
    engine = EngineProcess(EngineConfig(python), Launch(flags), tmp_path_factory.mktemp("vllm") / "log")
    try:
        engine.wait_until_ready(lambda: None)
        with httpx.Client(base_url=f"{engine.url}/v1", timeout=300) as client:
            yield client
    finally:
        engine.stop()


def our_prompt(chat, request):
    conversation = parse(Record("a test, line 1", request), set())
    try:
        return chat.request(conversation.messages, conversation)
    except BadRecord:
        return None


def without_reasoning(request):
    messages = [{k: v for k, v in message.items() if k != "reasoning_content"} for message in request["messages"]]
    return request | {"messages": messages}


@pytest.mark.parametrize("name", NAMES)
def test_our_prompts_are_vllms(vllm, target, name):
    chat = ChatFormat(tokenizer_for("qwen3"), DataConfig(chat_template=str(FOLDER / f"{name}.jinja")))
    fixed = {"model": MODEL_NAME, "chat_template": chat.template, "max_tokens": 1, "return_token_ids": True}
    for case, request in REQUESTS.items():
        response, ours = vllm.post("chat/completions", json=request | fixed), our_prompt(chat, request)
        if not response.is_success:
            # vLLM never gives a call's arguments as a string, so it fails on a template that needs one.
            needs_a_string = re.fullmatch(QUOTE_ARGUMENTS, name) and "can only concatenate str" in response.text
            assert case != "plain", response.text
            assert ours is None or needs_a_string, (case, response.text)
            continue
        theirs = response.json()["prompt_token_ids"]
        if ours != theirs and name in READ_ONLY_THINKING:
            ours = our_prompt(chat, without_reasoning(request))
        assert ours is not None, case
        assert (chat.tokenizer.decode(ours), ours) == (chat.tokenizer.decode(theirs), theirs), case


FUNCTION = TOOLS[0]["function"]
NAMESPACE = {"type": "namespace", "name": "sums", "description": "Sums.", "tools": [{"type": "function", **FUNCTION}]}
ITEMS = [
    ASKED,
    {"type": "function_call", "call_id": "k1", "namespace": "sums", "name": FUNCTION["name"], "arguments": "{}"},
    {"type": "function_call_output", "call_id": "k1", "output": "3"},
    {"type": "custom_tool_call", "call_id": "k2", "name": "shell", "input": "factor 91"},
    {"type": "custom_tool_call_output", "call_id": "k2", "output": "7 13"},
]
OTHER_APIS = {
    "thinking off": ("messages", {"messages": [ASKED], "max_tokens": 1, "thinking": {"type": "disabled"}}),
    "late system": ("messages", {"system": "Be brief.", "messages": [ASKED, SYSTEM], "max_tokens": 1}),
    "namespace and custom tool": (
        "responses",
        {"input": ITEMS, "tools": [NAMESPACE, {"type": "custom", "name": "shell"}], "max_output_tokens": 1},
    ),
}


@pytest.mark.parametrize("case", OTHER_APIS)
def test_a_call_of_another_api_has_as_many_prompt_tokens_as_in_vllm(vllm, target, case):
    """These APIs return no token ids. With this tokenizer, though, every byte of a prompt counts."""
    path, request = OTHER_APIS[case]
    response = vllm.post(path, json=request | {"model": MODEL_NAME}).raise_for_status().json()
    usage = response["usage"]
    theirs = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
    theirs += usage.get("cache_creation_input_tokens") or 0
    conversation = parse(Record("a test, line 1", {"request": request, "response": response}), set())
    assert len(ChatFormat(tokenizer_for("qwen3"), DataConfig()).prompt(conversation, last=True)) == theirs


def test_a_server_and_the_local_decoder_give_the_same_tokens(vllm, target, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [REQUESTS[case] for case in ("plain", "system", "no effort")])
    trace = write_lines(tmp_path / "trace.jsonl", [REQUESTS["tool result"]])
    settings = [f"target.name={target}", f"generate.prompts=[{prompts},{trace}]", "generate.max_new_tokens=20"]
    local = [*settings, f"output_dir={tmp_path / 'local'}"]
    served = [
        *settings,
        f"output_dir={tmp_path / 'served'}",
        f"generate.server={vllm.base_url}",
        f"generate.model={MODEL_NAME}",
    ]
    generated_rows(*local)
    parsed = generated_rows(*served)[0]["messages"][1]
    assert (parsed["reasoning_content"].strip(), parsed["content"].strip()) == ("Try 7.", "No.")
    (ours, our_manifest), (theirs, their_manifest) = trained_answers(*local), trained_answers(*served)
    assert (len(ours), ours[0][1]) == (5, ANSWER + "<|im_end|>")
    assert ours == theirs
    assert (our_manifest.fingerprint, their_manifest.notes) == (their_manifest.fingerprint, {})
