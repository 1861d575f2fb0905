"""An exported draft's `README.md`. It is meant to be shared, so it names no path of the machine that wrote it."""

import logging
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.drafting.protocols import Method
from megatron_ext.drafting.spec import Spec
from megatron_ext.publishing.images import image_caveats
from megatron_ext.publishing.launch_lines import MERGED
from megatron_ext.target.served import ServedTarget

logger = logging.getLogger(__name__)

_SPEEDUP, _SERVING = "## Measured speed-up", "## Serving"
_NOT_MEASURED = "Not measured. `megatron-eagle evaluate` does that, and `export` then quotes it here."


@dataclass(frozen=True)
class ModelCard:
    """What a draft is, what was measured of it, and how to serve it."""

    method: Method
    spec: Spec
    target: ServedTarget
    training: str
    """One line on what it learned from."""
    num_draft_tokens: int
    acceptance: str | None = None
    speedup: str | None = None
    gains: bool = True
    """False if no chain length is estimated to be faster than no draft."""
    is_beaten: bool = False
    """Whether its baseline accepted more."""
    lineage: str | None = None

    def text(self, draft: str = "/path/to/draft") -> str:
        """`draft` is what the launch lines call it."""
        base_model = [f"base_model: {self.target.name}"] if self.target.on_hub else []
        lines = self.method.serve_commands(self.spec, self.target.public(), draft, self.num_draft_tokens)
        sections = [
            "\n".join(["---", *base_model, f"tags: [{self.method.name}, speculative-decoding]", "---"]),
            f"# {self.method.title} draft",
            "Trained with megatron-eagle, for speculative decoding. It changes none of its target's output.",
            _verbatim(self._facts()),
            "## Acceptance",
            _verbatim(self.acceptance) if self.acceptance else _NOT_MEASURED,
            *(["## Lineage", _verbatim(self.lineage)] if self.lineage else []),
            *([_speedup_section(self.speedup)] if self.speedup else []),
            _SERVING,
            *map(_verbatim, [*self.caveats(), *lines]),
        ]
        return "\n\n".join(sections) + "\n"

    def caveats(self) -> list[str]:
        """Shell comments, to stand before a launch line."""
        caveats = image_caveats(self.target, self.method.name)
        if self.target.architecture is None:
            caveats.append(
                "# The target's family is unknown, so this is unchecked. `export target.name=...` checks it."
            )
        if self.target.is_adapter:
            caveats.append(f"# The target is a LoRA adapter. Merge it into its base, and save that in {MERGED}.")
        if not self.gains:
            caveats.append("# No chain length is estimated to gain, so serving this draft is not recommended.")
        if self.is_beaten:
            caveats.append("# Its baseline accepts more, so serving this draft in that one's place is not recommended.")
        return caveats

    def log_command(self, draft: Path) -> None:
        """The first engine's line for the draft in that folder, or why there is none."""
        lines = self.method.serve_commands(self.spec, self.target, str(draft.absolute()), self.num_draft_tokens)
        if command := next((line for line in lines if not line.startswith("#")), None):
            heading = "Its launch line:" if self.is_beaten else "Serve it with:"
            logger.info("%s", "\n".join([heading, *self.caveats(), command]))
        else:
            logger.warning("No engine is known to serve this draft:\n%s", "\n".join(lines))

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


def with_speedup(card: str, speedup: str) -> str:
    """A card's text with this measurement in place of any earlier one."""
    before, serving, after = card.partition(f"\n{_SERVING}\n")
    kept = before.partition(f"\n{_SPEEDUP}\n")[0]
    return f"{kept}\n{_speedup_section(speedup)}\n{serving}{after}"


def _speedup_section(speedup: str) -> str:
    return f"{_SPEEDUP}\n\n{_verbatim(speedup)}"


def _verbatim(text: str) -> str:
    """An indented block, which no text inside can end."""
    return "\n".join(f"    {line}" for line in text.splitlines())
