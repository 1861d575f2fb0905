"""On unseen prompts with images: a draft trained with images, against one trained on as many tokens of text.

The same command goes on from where it was stopped. Overrides choose another target or device.
"""

import argparse
import json
import logging
import random
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.drawings import write_prompts
from megatron_ext import api
from megatron_ext.data.config import Source
from megatron_ext.data.reading.folders import files_of
from megatron_ext.evaluation.held_out import replayed_answers
from megatron_ext.evaluation.measure import evaluate_draft
from megatron_ext.evaluation.unseen import unseen_prompts
from megatron_ext.run.session import open_session

_SMOLVLM = ["target.name=HuggingFaceTB/SmolVLM-256M-Instruct", "+data.processor_args.do_image_splitting=false"]
_SETTINGS = ["generate.max_new_tokens=128", "generate.batch_size=16", "features.cache=always", "data.held_out=0"]
_SETTINGS += ["data.max_length=1024", "eval.max_new_tokens=96", "eval.every=null", "eval.batch_size=12"]
_TEXTS_FOR_AN_IMAGE = 2
"""An image has tokens of its own, so it takes more conversations of text to match."""


class _Size(NamedTuple):
    """The size of some generated conversations."""

    conversations: int = 0
    tokens: int = 0
    answer_tokens: int = 0

    def plus(self, line: str) -> "_Size":
        answer = json.loads(line)["messages"][-1]
        written, read = len(answer["token_ids"]), answer["prompt_shared"] + len(answer["prompt_token_ids"])
        return _Size(self.conversations + 1, self.tokens + read + written, self.answer_tokens + written)

    def __str__(self) -> str:
        return f"{self.conversations} conversations, {self.tokens:,} tokens, {self.answer_tokens:,} of answers"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("outputs/bench/images"))
    parser.add_argument("--images", type=int, default=128, help="to train on")
    parser.add_argument("--unseen", type=int, default=36, help="images to evaluate on")
    parser.add_argument("--texts", default="bundled:train", help="JSON Lines of prompts, for the draft that sees text")
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("megatron_ext").setLevel(logging.INFO)
    folder, has_target = arguments.folder, any(word.startswith("target.name=") for word in arguments.overrides)
    settings = [*([] if has_target else _SMOLVLM), *_SETTINGS, *arguments.overrides]

    def config(name: str, *more: str) -> api.Config:
        return api.load_config([*settings, f"output_dir={folder / name}", *more])

    drawn = write_prompts(folder / "drawn.jsonl", arguments.images, seed=0)
    unseen = write_prompts(folder / "unseen.jsonl", arguments.unseen, seed=1)
    texts = files_of(Source(arguments.texts))[0].read_text().splitlines(keepends=True)
    random.Random(0).shuffle(texts)
    (folder / "asked.jsonl").write_text("".join(texts[: _TEXTS_FOR_AN_IMAGE * arguments.images]))
    with_images = api.generate(config("images", f"generate.prompts={drawn}"))
    all_texts = api.generate(config("text", f"generate.prompts={folder / 'asked.jsonl'}", "generate.batch_size=32"))
    size = _Size()
    for line in with_images.read_text().splitlines():
        size = size.plus(line)
    text_size = _keep_as_many(all_texts, size, folder / "text.jsonl")
    api.train(config("images", f"data.train={with_images}"))
    baseline = api.train(config("text", f"data.train={folder / 'text.jsonl'}")).draft
    with open_session(config("images", f"data.eval={unseen}", f"eval.baseline={baseline}")) as session:
        draft = str(session.folder.draft)  # The target answers once, and both drafts are replayed on its answers.
        evaluation = evaluate_draft(session, draft, unseen_prompts(session, draft), replayed_answers)
    print(f"On {evaluation['prompts']} unseen images, with {evaluation['num_draft_tokens']} draft tokens:")
    print(f"  trained with images ({size}): {_figure(evaluation)}")
    print(f"  trained on text ({text_size}): {_figure(evaluation['baseline'])}")
    for name, compared in {"all": evaluation["baseline"], **evaluation["baseline"]["by_group"]}.items():
        print(
            f"  paired difference, {name}: {compared['difference']:+.3f} {_interval(compared['difference_interval'])}"
        )


def _keep_as_many(generated: Path, wanted: _Size, kept: Path) -> _Size:
    """Keeps the fewest first conversations that have as many tokens as `wanted`, both in all and in their answers."""
    size, lines = _Size(), generated.read_text().splitlines(keepends=True)
    for line in lines:
        size = size.plus(line)
        if size.tokens >= wanted.tokens and size.answer_tokens >= wanted.answer_tokens:
            kept.write_text("".join(lines[: size.conversations]))
            return size
    raise SystemExit(f"The text has only {size}, and the images {wanted}. Give more --texts, or fewer --images.")


def _figure(counted: dict[str, Any]) -> str:
    return f"{counted['acceptance_length']:.3f} {_interval(counted['interval'])}"


def _interval(ends: list[float] | None) -> str:
    return f"({ends[0]:.3f} to {ends[1]:.3f})" if ends else "(no interval)"


if __name__ == "__main__":
    main()
