"""Builds the engines' launch commands, for any drafting method."""

import json
import shlex
from typing import Any

from megatron_ext.errors import printable
from megatron_ext.publishing.families import engines_for, gives_last_layer
from megatron_ext.target.served import ONE_CACHE_GROUP, ServedTarget

MERGED = "/path/to/merged"
_ADAPTIVE_IN_SGLANG = ("EAGLE", "EAGLE3")
_SGLANG = "python -m sglang.launch_server "

type Schedule = list[tuple[int, int, int]]
"""The fewest and the most requests of each range of loads, and its draft tokens. The last has no upper end."""


def no_line(engine: str, reason: str) -> str:
    return f"# {engine}: {printable(reason)}"


def cannot_tap(engine: str, target: ServedTarget) -> str | None:
    """Returns why the engine can't give a draft this target's hidden states, or None.

    A target of an unknown family is assumed to work.
    """
    if target.architecture is None or engine in engines_for(target.architecture):
        return None
    return f"not known to give a draft the right hidden states of a {target.architecture}."


def lacks_last_layer(engine: str, target: ServedTarget, taps: list[int]) -> str | None:
    """Returns why the engine can't serve a draft that reads the last layer's output, or None."""
    if taps[-1] != target.layers or gives_last_layer(engine, target.architecture):
        return None
    return f"not known to give a draft the last layer's output of a {target.architecture}."


def cache_flags(target: ServedTarget, window: int | None) -> list[str]:
    """Returns vLLM's KV cache flags for a draft with this sliding window.

    By default, vLLM gives the draft's layers their own KV cache group, and pads it to as many layers as the target has.
    A target with sliding windows or recurrent layers needs the groups itself, so it gets no flag.
    """
    return [ONE_CACHE_GROUP] if window and target.has_only_full_attention else []


def vllm_line(target: ServedTarget, speculative_config: dict[str, Any], window: int | None = None) -> str:
    settings = [*cache_flags(target, window), "--speculative-config", json.dumps(speculative_config)]
    if target.processor_args:
        settings += ["--mm-processor-kwargs", json.dumps(target.processor_args)]
    return shlex.join(["vllm", "serve", *_loading(target, "--trust-remote-code"), *settings])


def sglang_line(target: ServedTarget, options: dict[str, Any]) -> str:
    """Returns SGLang's launch command. `options` holds the `--speculative-` flags, without that prefix."""
    flags = [word for name, value in options.items() for word in (f"--speculative-{name}", str(value))]
    model = ["--model-path", *_loading(target, "--trust-remote-code")]
    return _SGLANG + shlex.join([*model, *flags])


def tensorrt_llm_line(target: ServedTarget, speculative_config: dict[str, Any]) -> str:
    """Returns TensorRT-LLM's launch command.

    It writes the settings to a YAML file, the only way that they are accepted.
    """
    file = "trtllm-draft.yaml"
    serve = ["trtllm-serve", *_loading(target, "--trust_remote_code"), "--config", file]
    return _after_writing(file, {"speculative_config": speculative_config}, serve)


def with_schedule(line: str, schedule: Schedule) -> str:
    """Returns a launch command that changes its number of draft tokens with the load, if its engine can do that."""
    if len(schedule) > 1 and line.startswith("vllm serve "):
        words = shlex.split(line)
        place = words.index("--speculative-config") + 1
        words[place] = json.dumps(json.loads(words[place]) | {"num_speculative_tokens_per_batch_size": schedule})
        return shlex.join(words)
    if len(schedule) > 1 and line.startswith(_SGLANG):
        words, file = shlex.split(line), "sglang-draft.json"
        if words[words.index("--speculative-algorithm") + 1] in _ADAPTIVE_IN_SGLANG:
            steps = {fewest: {"candidate_steps": [count]} for fewest, _, count in schedule}
            return _after_writing(
                file, steps, [*words, "--speculative-adaptive", "--speculative-adaptive-config", file]
            )
    return line


def _after_writing(file: str, settings: dict[Any, Any], command: list[str]) -> str:
    """Returns a shell line that writes the settings to a file, and then runs the command."""
    return f"printf %s {shlex.quote(json.dumps(settings, ensure_ascii=False))} > {file} && {shlex.join(command)}"


def _loading(target: ServedTarget, trust_flag: str) -> list[str]:
    """Returns the model argument, and the flags for loading it."""
    model = [target.name, "--revision", target.revision] if target.revision else [target.name]
    return [*([MERGED] if target.is_adapter else model), *([trust_flag] if target.trust_remote_code else [])]
