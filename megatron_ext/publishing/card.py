"""Writes an exported draft's model card, `README.md`. It is meant to be shared, so it names no local path."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.drafting.protocols import Method
from megatron_ext.drafting.spec import Spec
from megatron_ext.publishing.families import NEW_IN_VLLM
from megatron_ext.publishing.images import image_caveats
from megatron_ext.publishing.launch_lines import MERGED
from megatron_ext.target.served import ServedTarget

logger = logging.getLogger(__name__)

_SPEEDUP, _SERVING = "## Measured speed-up", "## Serving"
_ANY_DRAFT = "/path/to/draft"
_NOT_MEASURED = "Not measured. `megatron-eagle evaluate` does that, and `export` then quotes it here."


@dataclass(frozen=True)
class Advice:
    """The recommended number of draft tokens, and how it was found."""

    count: int | None
    """The number of draft tokens, or None if no number is faster than serving without a draft."""
    found: Literal["estimated", "measured"]
    conditions: str = ""

    def __str__(self) -> str:
        if self.count is None:
            return f"No chain length is {self.found} to gain, so serving this draft is not recommended."
        return f"A chain of {self.count} is {self.found} to be the fastest {self.conditions}."


@dataclass(frozen=True)
class ModelCard:
    """A draft's description, measurements and launch commands."""

    method: Method
    spec: Spec
    target: ServedTarget
    training: str
    """One line that describes the training data."""
    num_draft_tokens: int
    """The number of draft tokens in the launch commands, unless `advice` gives another."""
    acceptance: str | None = None
    speedup: str | None = None
    advice: Advice | None = None
    is_beaten: bool = False
    """True if the baseline draft had a higher acceptance length."""
    lineage: str | None = None

    def text(self, draft: str = _ANY_DRAFT) -> str:
        """Returns the card's Markdown. `draft` is the draft's path or hub id in the launch commands."""
        base_model = [f"base_model: {self.target.name}"] if self.target.on_hub else []
        sections = [
            "\n".join(["---", *base_model, f"tags: [{self.method.name}, speculative-decoding]", "---"]),
            f"# {self.method.title} draft",
            "Trained with megatron-eagle, for speculative decoding. It changes none of its target's output.",
            _verbatim(self._facts()),
            "## Acceptance",
            _verbatim(self.acceptance) if self.acceptance else _NOT_MEASURED,
            *(["## Lineage", _verbatim(self.lineage)] if self.lineage else []),
            self._ending(draft),
        ]
        return "\n\n".join(sections)

    def with_new_ending(self, text: str) -> str:
        """Returns an earlier card's `text`, with its speed-up and launch commands replaced by this card's."""
        kept = text.partition(f"\n{_SERVING}\n")[0].partition(f"\n{_SPEEDUP}\n")[0]
        return f"{kept}\n{self._ending(_ANY_DRAFT)}"

    def serving(self, draft: str = _ANY_DRAFT) -> list[str]:
        """Returns the caveats and each engine's launch command, without any local path."""
        return [*self.caveats(), *self._lines(self.target.public(), draft)]

    def caveats(self) -> list[str]:
        """Returns the warnings to print before a launch command, as shell comments."""
        caveats = image_caveats(self.target, self.method.name)
        if self.target.architecture is None:
            caveats.append(
                "# The target's family is unknown, so this is unchecked. `export target.name=...` checks it."
            )
        if self.target.architecture in NEW_IN_VLLM:
            caveats.append("# For this family, the line needs vLLM 0.36. Version 0.32 can't give a draft its states.")
        if self.target.is_adapter:
            caveats.append(f"# The target is a LoRA adapter. Merge it into its base, and save that in {MERGED}.")
        if self.advice:
            caveats.append(f"# {self.advice}")
        if self.is_beaten:
            caveats.append("# Its baseline accepts more, so serving this draft in that one's place is not recommended.")
        return caveats

    def log_command(self, draft: Path) -> None:
        """Logs the first engine's launch command for the draft in that folder, or why there is none."""
        lines = self._lines(self.target, str(draft.absolute()))
        if command := next((line for line in lines if not line.startswith("#")), None):
            heading = "Its launch line:" if self.is_beaten else "Serve it with:"
            logger.info("%s", "\n".join([heading, *self.caveats(), command]))
        else:
            logger.warning("No engine is known to serve this draft:\n%s", "\n".join(lines))

    def _lines(self, target: ServedTarget, draft: str) -> list[str]:
        advised = self.advice.count if self.advice else None
        return self.method.serve_commands(self.spec, target, draft, advised or self.num_draft_tokens)

    def _ending(self, draft: str) -> str:
        speedup = [_SPEEDUP, _verbatim(self.speedup)] if self.speedup else []
        return "\n\n".join([*speedup, _SERVING, *map(_verbatim, self.serving(draft))]) + "\n"

    def _facts(self) -> str:
        spec, target = self.spec, self.target
        name = target.name if target.on_hub else Path(target.name).name
        facts = [
            f"target: {name}" + (f", revision {target.revision}" if target.revision else ""),
            f"data: {self.training}",
            f"auxiliary hidden states (taps): the inputs of layers {spec.taps}",
            f"draft vocabulary: {spec.vocab_size:,} of {spec.target_vocab_size:,}",
        ]
        return "\n".join(facts)


def _verbatim(text: str) -> str:
    """Formats text as an indented Markdown code block, which nothing in the text can end."""
    return "\n".join(f"    {line}" for line in text.splitlines())
