"""Checks that a request goes through this vLLM as the tap expects. Otherwise calls would fail, or go unlogged."""

import importlib
import inspect
from typing import Any

_GENERATE = "vllm.v1.engine.async_llm:AsyncLLM.generate"
_PARAMETERS = {
    _GENERATE: {"prompt", "sampling_params", "lora_request"},
    "vllm.outputs:RequestOutput": {"prompt_token_ids", "outputs"},
    "vllm.outputs:CompletionOutput": {"index", "text", "token_ids", "finish_reason", "stop_reason"},
    "vllm.sampling_params:SamplingParams": {"temperature", "detokenize", "output_kind"},
}
_SOURCES = {
    **{
        f"vllm.entrypoints.openai.{endpoint}.serving": ("self.engine_client.generate(", "lora_request=lora_request")
        for endpoint in ("chat_completion", "completion", "responses")
    },
    "vllm.entrypoints.anthropic.api_router": ("/v1/messages",),
    "vllm.entrypoints.anthropic.serving": ("self.create_chat_completion(",),
    "vllm.inputs.engine": ('Literal["token"]', 'Literal["multimodal"]', "mm_placeholders"),
    "vllm.sampling_params:RequestOutputKind": ("DELTA",),
}


def require_known_request_path() -> None:
    try:
        lacks = [
            f"{name} takes no {parameter}"
            for name, needed in _PARAMETERS.items()
            for parameter in sorted(needed - set(inspect.signature(_found(name)).parameters))
        ]
        for name, pieces in _SOURCES.items():
            lacks += [f"{name} has no {piece}" for piece in pieces if piece not in inspect.getsource(_found(name))]
        if not inspect.isasyncgenfunction(_found(_GENERATE)):
            lacks.append(f"{_GENERATE} is no asynchronous generator")
    except (ImportError, AttributeError) as error:
        lacks = [str(error)]
    if lacks:
        raise RuntimeError(
            f"megatron-eagle's plugin doesn't know how this vLLM handles a request: {'; '.join(lacks)}. Use vLLM 0.32 "
            "to 0.36, upgrade megatron-eagle, or serve with the plain line on the draft's card."
        )


def _found(name: str) -> Any:
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    return found
