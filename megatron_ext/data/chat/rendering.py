"""Renders the text that a server feeds the model, by giving a request to the chat template as vLLM does."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property
from typing import Any

import jinja2
from jinja2 import meta, nodes, sandbox
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from megatron_ext.data.chat.images import ImageFormat
from megatron_ext.data.reading.messages import (
    Message,
    filled,
    image_parts,
    is_image,
    parts_of,
    text_of,
    with_quoted_arguments,
)
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError, one_line

_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError)

# These markers show where a template puts each part of a message.
ASKED, CONTENT, REASONING, NAME = (f"@@megatron-eagle-{part}@@" for part in ("user", "text", "reason", "name"))
USER = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": CONTENT}


@dataclass(frozen=True)
class Options:
    """The inputs that a request gives the chat template besides the messages."""

    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


class Renderer:
    """Renders a tokenizer's chat template, or `own_template` in its place, with `today` as the date."""

    def __init__(
        self, tokenizer: Any, own_template: str | None, today: date, images: ImageFormat | None = None
    ) -> None:
        self._tokenizer, self._own_template, self._images = tokenizer, own_template, images
        # `apply_chat_template` accepts no function as a variable, so the date must be set on the compiled template.
        self._variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": today.strftime}
        self.own_code = _own_code(tokenizer)
        """The tokenizer's `apply_chat_template` if the model's publisher wrote it, and otherwise None."""

    def source(self, tools: list[Any] | None = None) -> str:
        """Returns the template's source. Some tokenizers have a second template for requests with tools."""
        return self._tokenizer.get_chat_template(self._own_template, tools)

    def prompt(self, messages: Sequence[Message], options: Options) -> str:
        return self.render(messages, options, open_turn=True)

    def render(self, messages: Sequence[Message], options: Options, open_turn: bool = False) -> str:
        """Renders the messages, with each image expanded as the model's processor expands it."""
        messages = self.with_system_first(messages)
        if not (self._images and image_parts(messages)):
            return self._fill(self.source(options.tools), messages, options, open_turn, "")
        # The processor's template may be the only one that handles images. vLLM prefers it unless the request has
        # tools.
        own = None if self._own_template or options.tools else self._images.processor.chat_template
        source = own if isinstance(own, str) else self.source(options.tools)
        text = self._fill(source, messages, options, open_turn, self._images.placeholder)
        return self._images.expanded(text, messages)

    def with_system_first(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Merges a call's `inline` system messages into its first one, if vLLM's /v1/messages does so for this
        template.
        """
        if not any("inline" in message for message in messages) or self._takes_late_system:
            return messages
        texts = (text_of(message["content"] or "") for message in messages if message["role"] == "system")
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": "".join(texts)}, *others]

    @cached_property
    def _takes_late_system(self) -> bool:
        """True if the template accepts a system message after the first turn. vLLM tests this in a bare Jinja
        environment, so a template that fails there for any other reason counts as refusing it.
        """
        bare = sandbox.ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        messages = [{"role": role, "content": "t"} for role in ("system", "user", "system", "user")]
        try:
            for source in (self.source(), self.source([])):
                bare.from_string(source).render(messages=messages, add_generation_prompt=False)
        except _TEMPLATE_ERRORS:
            return False
        return True

    def _fill(
        self, source: str, messages: Sequence[Message], options: Options, open_turn: bool, placeholder: str
    ) -> str:
        template = _template(source)
        if not template.knows_developer and any(message["role"] == "developer" for message in messages):
            messages = _with_one_system_message(messages)
        tools = options.tools and [openai_tool(tool) for tool in options.tools]
        arguments = options.arguments | {"tools": tools, "add_generation_prompt": open_turn}

        def attempt(quoted: bool) -> str:
            served = [_served(message, template.wants_parts, quoted, placeholder) for message in messages]
            if self.own_code:
                return self._by_own_code(source, served, arguments)
            return template.compiled.render(self._variables | arguments, messages=served)

        try:
            try:
                return attempt(quoted=False)
            except TypeError:  # Some templates concatenate a tool call's arguments with a string.
                return attempt(quoted=True)
        except _TEMPLATE_ERRORS as error:
            raise BadRecord(f"the chat template refuses the conversation ({one_line(error)})") from error

    def _by_own_code(self, source: str, messages: list[Message], arguments: dict[str, Any]) -> str:
        """Renders with the publisher's `apply_chat_template`.

        As in vLLM, it gets only the arguments that are named by it, by transformers' own method or by the template.
        """
        methods = (self._tokenizer.apply_chat_template, PreTrainedTokenizerBase.apply_chat_template)
        known = _variables_in(source).union(*(inspect.signature(method).parameters for method in methods))
        taken = {name: value for name, value in arguments.items() if name in known}
        return self._tokenizer.apply_chat_template(messages, **taken | {"chat_template": source, "tokenize": False})


def _own_code(tokenizer: Any) -> Any:
    """Returns the publisher's own `apply_chat_template`, or None. transformers loads a publisher's class only with
    `target.trust_remote_code`.
    """
    method = type(tokenizer).apply_chat_template
    return None if method.__module__.startswith("transformers.") else method


@cache
def _variables_in(source: str) -> set[str]:
    return meta.find_undeclared_variables(_template(source).compiled.environment.parse(source))


def _served(message: Message, wants_parts: bool, quoted: bool, placeholder: str) -> Message:
    served: Message = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
    parts = [{"type": "image"} if is_image(part) else part for part in parts_of(message)]
    placeholders = [placeholder for part in parts if "text" not in part]
    texts = [part["text"] for part in parts if "text" in part and (wants_parts or part["text"])]
    as_parts = wants_parts and (message["role"] != "tool" or placeholders) and "merged" not in message
    served["content"] = parts if as_parts else "\n".join(placeholders + texts)
    if "reasoning_content" in message:  # Templates read the reasoning under any of these three names.
        served |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message["reasoning_content"])
    if calls := message.get("tool_calls"):
        served["tool_calls"] = [with_quoted_arguments(call) for call in calls] if quoted else calls
    return served


def openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool with the fields that vLLM keeps, in vLLM's order.

    The order matters, since templates print the tool as JSON.
    """
    function = tool.get("function", tool)
    if not isinstance(function, dict) or "name" not in function:
        return tool
    deferred = filled({"defer_loading": tool.get("defer_loading")})
    kept = {key: function.get(key) for key in ("name", "description", "parameters")}
    flags = filled({"strict": function.get("strict"), "defer_loading": function.get("defer_loading")})
    return {"type": "function", "function": kept | flags | deferred, **deferred}


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [{**messages[0], "role": "system"}, *others]
    texts = (text_of(message["content"] or "") for message in instructions)
    # vLLM leaves the merged message's content a string, even for a template that wants parts.
    return [{"role": "system", "content": "\n\n".join(filter(None, texts)), "merged": True}, *others]


@dataclass(frozen=True)
class _Template:
    compiled: jinja2.Template
    wants_parts: bool
    knows_developer: bool


@cache
def _template(source: str) -> _Template:
    try:
        compiled = _compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"Line {error.lineno} of the chat template is not valid Jinja ({one_line(error)}). "
            "Give a working one in data.chat_template."
        ) from error
    knows_developer = "'developer'" in source or '"developer"' in source
    return _Template(compiled, _loops_over_content(compiled.environment.parse(source)), knows_developer)


def _loops_over_content(tree: nodes.Template) -> bool:
    """Returns whether the template loops over a message's content.

    If it does, vLLM passes every content as a list of parts, and otherwise as a string.
    """
    lists = {"messages"}
    while aliases := set(_aliases(tree, lists)) - lists:
        lists |= aliases
    loops = list(tree.find_all(nodes.For))
    messages = {_name(loop.target) for loop in loops if _name(_unfiltered(loop.iter)) in lists} - {None}

    def is_content(node: nodes.Node) -> bool:
        match _unfiltered(node):
            case (
                nodes.Getattr(node=owner, attr="content") | nodes.Getitem(node=owner, arg=nodes.Const(value="content"))
            ):
                return _name(owner) in messages
        return False

    holding_content = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        names = {name for name, value in _passed_to(macro, tree) if is_content(value)}
        holding_content |= {id(loop): names for loop in macro.find_all(nodes.For)}
    return any(is_content(loop.iter) or _name(loop.iter) in holding_content[id(loop)] for loop in loops)


def _aliases(tree: nodes.Template, names: set[str]) -> Iterator[str]:
    for assignment in tree.find_all(nodes.Assign):
        if _name(_unfiltered(assignment.node)) in names and (name := _name(assignment.target)):
            yield name


def _passed_to(macro: nodes.Macro, tree: nodes.Template) -> Iterator[tuple[str, nodes.Expr]]:
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _unfiltered(node: Any) -> Any:
    """Returns the expression inside any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or isinstance(getattr(node, "arg", None), nodes.Slice):
        node = node.node
    return node


def _name(node: Any) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None
