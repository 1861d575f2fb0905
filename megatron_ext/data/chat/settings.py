"""Refuses a logged request whose own settings gave the model a different prompt than the run's settings would."""

from typing import Any

from megatron_ext.data.chat.images import ImageFormat
from megatron_ext.data.reading.messages import expect

_SGLANGS_FOR_IMAGES = ("images_config", "min_dynamic_patch", "max_dynamic_patch")


def require_same_text(settings: dict[str, Any], template: str | None) -> None:
    """Refuses a request whose own chat template differs from `template`, which is the one that the run uses for it."""
    own = settings.get("chat_template")
    expect(
        own is None or str(own).strip() == (template or "").strip(),
        "the request brings a chat_template of its own; save it as a file, and give that in data.chat_template",
    )


def require_same_tokens(settings: dict[str, Any], text: str, tokens: list[int], tokenizer: Any) -> None:
    """Refuses a request whose settings changed its tokens. `text` and `tokens` are the prompt as the run builds it."""
    limit = settings.get("truncate_prompt_tokens", -1)  # With -1, only a prompt that fills the context is cut.
    expect(
        limit == -1 or (type(limit) is int and len(tokens) <= limit),
        f"the request has truncate_prompt_tokens, so the model read only a part of its {len(tokens):,} tokens",
    )
    if "add_special_tokens" in settings:
        adds = bool(settings["add_special_tokens"])
        expect(
            tokenizer(text, add_special_tokens=adds, verbose=False)["input_ids"] == tokens,
            f"the request has add_special_tokens={str(adds).lower()}, so the model read other tokens than usual",
        )


def require_same_images(settings: dict[str, Any], images: ImageFormat) -> None:
    own = settings.get("mm_processor_kwargs", {})
    expect(isinstance(own, dict), "mm_processor_kwargs must be an object")
    differing = [str(name)[:40] for name, value in own.items() if images.arguments.get(name) != value]
    expect(
        not differing,
        f"the request's mm_processor_kwargs set {', '.join(differing[:8])}, so the server gave its images other "
        "tokens; give data.processor_args the same values",
    )
    media = settings.get("media_io_kwargs")
    expect(
        not (isinstance(media, dict) and media.get("image")),
        "the request has media_io_kwargs for images, so the model saw other pixels",
    )
    for name in _SGLANGS_FOR_IMAGES:
        expect(name not in settings, f"the request has {name}, so the server gave its images other tokens")
