"""The chat templates that the TRL wheel ships, and what their models write, spelt out for each family.

It is the oracle for the rule in docs/tokens.md, so it uses nothing of the product's: every turn's prompt is rendered
whole by transformers, and every answer is put together from the table below.
`python -m tests.support.real_templates` prints each template's result in each case.
"""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
"""The `_training` ones are TRL's own rewrites, which no model ships."""


@dataclass(frozen=True)
class Family:
    """What a model writes: `before` and `after` its content, `think` around its reasoning, and `call` for add(a=1)."""

    after: str
    before: str = ""
    think: tuple[str, str] | None = None
    """With thinking on, and without what the prompt has given already."""
    call: str | None = None
    eos: str | None = None
    spacing: tuple[str, str] = ("", "")
    """What it writes straight after `</think>`, before content and before a call."""


IM_END, DEEPSEEK_END = "<|im_end|>", "<｜end▁of▁sentence｜>"
THINK, OPENED, TIGHT = ("<think>\n", "\n</think>\n\n"), ("", "\n</think>\n\n"), ("", "</think>")
JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
SPACED_GLM_CALL = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
LFM_CALL = "<|tool_call_start|>[add(a=1)]<|tool_call_end|><|im_end|>"
GEMMA_THINK, GEMMA_CALL = ("<|channel>thought\n", "\n<channel|>"), "<|tool_call>call:add{a:1}<tool_call|>"
MUSE_CALL = '<atem:function_calls>\n<atem:invoke name="add">\n<atem:parameter name="a">1</atem:parameter>\n'
MUSE_CALL = f" to=add<|message|>{MUSE_CALL}</atem:invoke>\n</atem:function_calls><|eot|>"


def deepseek(text):
    return text.replace("|", "｜").replace("_", "▁")


V3_CALL = '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>add\n```json\n{"a": 1}\n```<|tool_call_end|>'
V3_CALL = deepseek(V3_CALL + "<|tool_calls_end|><|end_of_sentence|>")
V31_CALL = '<|tool_calls_begin|><|tool_call_begin|>add<|tool_sep|>{"a": 1}<|tool_call_end|><|tool_calls_end|>'
V31_CALL = deepseek(V31_CALL + "<|end_of_sentence|>")
V4_CALL = '<|DSML| calls>\n<|DSML| invoke name="add">\n<|DSML| parameter name="a" string="false">1</|DSML| parameter>\n'
V4_CALL = deepseek(V4_CALL + "</|DSML| invoke>\n</|DSML| calls><|end_of_sentence|>")

# The first pattern that matches a template's whole name gives its family.
FAMILIES = {
    "cohere": Family("<|END_OF_TURN_TOKEN|>"),
    "cohere2": Family("<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", eos="<|END_OF_TURN_TOKEN|>"),
    "deepseek_r1_distill": Family(DEEPSEEK_END, think=OPENED),
    "deepseek_r1_distill_v2": Family(DEEPSEEK_END, think=THINK),
    "deepseekv3": Family(DEEPSEEK_END, think=OPENED, call=V3_CALL),
    "deepseekv3_v2": Family(DEEPSEEK_END, think=THINK, call=V3_CALL),
    "deepseekv3_v3": Family(DEEPSEEK_END),
    "deepseekv3_v4": Family(DEEPSEEK_END, call=V3_CALL),
    "deepseekv3_v[56]": Family(DEEPSEEK_END, think=TIGHT, call=V31_CALL),
    "deepseekv4.*": Family(DEEPSEEK_END, think=TIGHT, call=V4_CALL, spacing=("", "\n\n")),
    "gemma3?": Family("<end_of_turn>"),
    "gemma4_v[26]": Family("<turn|>", think=GEMMA_THINK, call=GEMMA_CALL + "<turn|>"),
    "gemma4.*|diffusion_gemma": Family("<turn|>", think=GEMMA_THINK, call=GEMMA_CALL + "<|tool_response>"),
    "glm4moe": Family(
        "<|user|>", think=("\n<think>", "</think>"), call=SPACED_GLM_CALL + "<|observation|>", spacing=("\n", "\n")
    ),
    "glm.*": Family("<|user|>", think=TIGHT, call=GLM_CALL + "<|observation|>"),
    "gptoss": Family(
        "<|return|>",
        "<|channel|>final<|message|>",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>',
    ),
    "idefics.|smolvlm.*": Family("<end_of_utterance>", " "),
    "inkling": Family(
        "<|end_message|><|content_model_end_sampling|>",
        "<|content_text|>",
        ("<|content_thinking|>", "<|end_message|><|message_model|>"),
        'add<|content_invoke_tool_json|>{"name":"add","args":{"a":1}}<|end_message|><|content_model_end_sampling|>',
        eos="<|content_model_end_sampling|>",
    ),
    "laguna(_v2)?": Family(
        "\n</assistant>", think=("\n", "\n</think>"), call=f"{SPACED_GLM_CALL}\n</assistant>", spacing=("\n", "\n")
    ),
    "laguna_v[34]": Family("</assistant>", think=TIGHT, call=GLM_CALL + "</assistant>"),
    "lfm2": Family(IM_END),
    "lfm2_v2": Family(IM_END, call=LFM_CALL),
    "lfm2_v3": Family(IM_END, think=THINK),
    "lfm2_2_5_v3": Family(IM_END, think=TIGHT, call=LFM_CALL),
    "lfm2_2_5.*": Family(IM_END, think=("<think>", "</think>"), call=LFM_CALL),
    "llama3(_1_v2)?": Family("<|eot_id|>"),
    "llama3_[12]": Family("<|eot_id|>", call='{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
    "llava_next|mistral(_v2)?": Family("</s>", " "),
    "mistral_v3": Family("</s>"),
    "mistral_.*": Family("</s>", think=("[THINK]", "[/THINK]"), call='[TOOL_CALLS]add[ARGS]{"a": 1}</s>'),
    "muse.*": Family("<|eot|>", " to=user<|message|>", (" to=self<|message|>", "<|eom|><|start|>assistant"), MUSE_CALL),
    "nemotron_3_(nano|super)": Family(
        IM_END, think=("", "\n</think>\n"), call=f"{XML_CALL}\n{IM_END}", spacing=("", "\n")
    ),
    "nemotron.*": Family(IM_END, think=TIGHT, call=f"{XML_CALL}\n{IM_END}", spacing=("", "\n")),
    "olmo3_instruct.*": Family("</s>", call="<function_calls>add(a=1)</function_calls></s>"),
    "olmo3_think.*": Family("</s>", think=TIGHT),
    "phi4": Family(IM_END),
    "phi.*": Family("<|end|>"),
    "qwen2(_base|_5_vl)?|smollm2": Family(IM_END),
    "qwen2_5.*|qwen3_instruct_2507|qwen3_vl": Family(IM_END, call=JSON_CALL),
    "qwen3(_v2|_instruct_2507_v2)?": Family(IM_END, think=THINK, call=JSON_CALL),
    "qwen3_thinking_2507": Family(IM_END, think=OPENED, call=JSON_CALL),
    "qwen3_coder.*": Family(IM_END, call=XML_CALL + IM_END),
    "qwen3_.*": Family(IM_END, think=OPENED, call=XML_CALL + IM_END),
}
# vLLM gives these a content as a list of parts. The serving tests hold this against vLLM itself.
TAKE_PARTS = "gemma[34].*|diffusion.*|glm.*|idefics.|inkling|lfm2_(2_5.*|v3)|llava_next|mistral_(large.*|medium.*|v2)"
TAKE_PARTS += "|muse_glimmer.*|qwen2_5_vl|qwen3_([568].*|vl)|smolvlm.*"
QUOTE_ARGUMENTS = "deepseekv3(_v[2456])?"
SPECIAL = r"<[|｜][^<>\s'\"{}]+>|<[\w/]+\|>|<(?:start|end)_of_\w+>|</?think>|</?assistant>|\[/?[A-Z_]{4,}\]"


def family_of(name):
    return next(family for pattern, family in FAMILIES.items() if re.fullmatch(pattern, name))


@cache
def tokenizer_for(name):
    """Bytes, with the template's special tokens, and merges that can join a prompt's end to an answer's start."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = [("Ċ", "Ċ"), ("Ġ", "N"), ("Ġ", "Y"), ("N", "o")]  # Ċ is a line break, and Ġ a space.
    vocabulary |= {"".join(pair): 256 + index for index, pair in enumerate(merges)}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *re.findall(SPECIAL, template)}))
    eos = family_of(name).eos or "</s>"
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template)


def chat_for(name):
    return ChatFormat(tokenizer_for(name), DataConfig())


def encode(chat, record):
    return chat.encode(parse(Record("a test, line 1", record), set()))


def answers_in(rows, tokenizer):
    """Each supervised span's text, with the tokens before it. Takes a record's rows, or a corpus."""
    found = []
    for example in getattr(rows, "examples", rows):
        tokens, start = example.tokens.tolist(), 0
        for supervised, span in itertools.groupby(example.mask):
            end = start + len(list(span))
            found += [(tokens[:start], tokenizer.decode(tokens[start:end]))] if supervised else []
            start = end
    return found


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, **fields):
    return {"role": "assistant", "content": text, **({"reasoning_content": reasoning} if reasoning else {}), **fields}


def call(reasoning=None, number=0):
    function = {"name": "add", "arguments": '{"a": 1}'}
    return assistant(None, reasoning, tool_calls=[{"id": f"call{number:05}", "type": "function", "function": function}])


def result(number=0):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "content": f"Result {number}"}


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "x"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": on, "thinking": on}} for on in (True, False))


def cases(family):
    """Records by name. An inline answer is the model's own text, as a server with no reasoning parser returns it."""
    opening, closing = family.think or ("<think>", "</think>")
    asked, again, cut = user("Is 91 prime?"), user("And 97?"), {"finish_reason": "length"}
    parts = user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    inline = assistant(f"{opening}Try 7.{closing}{family.before}No.")
    steps = [message for n in range(11) for message in (call("Add." if n == 2 else None, n), result(n))]
    return {
        "plain": {"messages": [asked, assistant("No.")]},
        "spaced": {"messages": [asked, assistant("\nNo. "), again, assistant("Yes.")], **OFF},
        "parts": {"messages": [parts, assistant("No.")]},
        "reasoning": {"messages": [asked, assistant("No.", "Try 7.")], **ON},
        "inline": {"messages": [asked, inline], **ON},
        "cut off": {"messages": [asked, assistant("No", "Try 7.")], **ON, **cut},
        "cut in reasoning": {"messages": [asked, assistant(None, "Try 7")], **ON, **cut},
        "cut inline": {"messages": [asked, assistant(f"{opening}Try 7")], **ON, **cut},
        "turns": {"messages": [asked, assistant("No."), again, assistant("Yes.")], **OFF},
        "reasoning turns": {"messages": [asked, assistant("No.", "Try 7."), again, assistant("Yes.", "Hm.")], **ON},
        "weight 0": {"messages": [asked, assistant("No.", weight=0), again, assistant("Yes.")]},
        "12 turns": {"messages": [m for n in range(12) for m in (user(f"{n}?"), assistant(f"No {n}."))], **OFF},
        "call": {"messages": [asked, call()], "tools": TOOLS, **OFF},
        "agent": {"messages": [asked, call("Add."), result(), assistant("No.", "Hm.")], "tools": TOOLS, **ON},
        "long agent": {"messages": [asked, *steps, assistant("No."), again, assistant("Yes.")], "tools": TOOLS, **ON},
    }


def served_prompt(name, record, turn):
    """The tokens for the record's first `turn` messages."""

    def served(message):
        content, message = message["content"], dict(message)
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        as_parts = re.fullmatch(TAKE_PARTS, name) and message["role"] != "tool"
        message["content"] = parts if as_parts else "\n".join(part["text"] for part in parts)
        if "reasoning_content" in message:
            message["reasoning"] = message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message and not re.fullmatch(QUOTE_ARGUMENTS, name):
            message["tool_calls"] = [
                {**c, "function": {**c["function"], "arguments": json.loads(c["function"]["arguments"])}}
                for c in message["tool_calls"]
            ]
        return message

    return tokenizer_for(name).apply_chat_template(
        [served(message) for message in record["messages"][:turn]],
        tools=record.get("tools"),
        add_generation_prompt=True,
        return_dict=False,
        **record.get("chat_template_kwargs", {}),
    )


def written(name, message, cut_off, prompt):
    family, content, reasoning = family_of(name), message["content"], message.get("reasoning_content")
    opening, closing = family.think or ("", "")
    thought = opening + reasoning + closing if reasoning and family.think else ""
    if prompt.endswith(GEMMA_THINK[0]):  # After a tool's result, Gemma 4 is given its opening, and DeepSeek is not.
        thought = thought.removeprefix(opening)
    elif thought and not opening and not prompt.rstrip().endswith("<think>"):
        thought = ("<think>" if family.think == TIGHT else "<think>\n") + thought
    before, before_call = family.spacing if (prompt + thought).endswith("</think>") else ("", "")
    if "tool_calls" in message:
        return thought + before_call + family.call
    if content is None:
        return thought.removesuffix(closing)
    before += family.before
    has_its_own = content[0].isspace() if before.isspace() else opening and content.startswith(opening)
    after = family.after.lstrip() if content[-1].isspace() else family.after
    return thought + ("" if has_its_own else before) + content + ("" if cut_off else after)


def expected_answers(name, record):
    """Each answer after its prompt, and the fewest rows that hold them. None if the template has no way to say it."""
    tokenizer, messages, answers, rows, row = tokenizer_for(name), record["messages"], [], 0, None
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if "tool_calls" in message and family_of(name).call is None:
            return None
        try:
            prompt = served_prompt(name, record, turn)
        except jinja2.TemplateError:
            return None
        cut_off = "finish_reason" in record and turn == len(messages) - 1
        if text := written(name, message, cut_off, tokenizer.decode(prompt)):
            answers.append((prompt, text))
            rows += row is None or prompt[: len(row)] != row
            row = prompt + tokenizer.encode(text, add_special_tokens=False)
    return answers, rows


def found_answers(chat, record):
    try:
        rows = encode(chat, record)
    except BadRecord:
        return None
    return answers_in(rows, chat.tokenizer), len(rows.examples)


def print_table():
    """A number is the rows of a right result, `-` a named refusal where the template has no way to say it."""
    groups = defaultdict(list)
    for name in NAMES:
        chat, cells = chat_for(name), []
        for record in cases(family_of(name)).values():
            found = found_answers(chat, record)
            cells.append("WRONG" if found != expected_answers(name, record) else str(found[1]) if found else "-")
        groups[" | ".join(cells)].append(name)
    headings = list(cases(Family("")))
    print(f"| Templates ({len(NAMES)}) | {' | '.join(headings)} |\n|{'---|' * (len(headings) + 1)}")
    for cells, names in groups.items():
        print(f"| {', '.join(names)} | {cells} |")
    print(f"\n{print_table.__doc__}")


if __name__ == "__main__":
    print_table()
