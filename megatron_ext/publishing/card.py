"""Writes an exported draft's model card, `README.md`. It is meant to be shared, so it names no local path."""

import logging
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.drafting.protocols import Method
from megatron_ext.drafting.spec import Spec
from megatron_ext.publishing.advice import Advice
from megatron_ext.publishing.families import NEW_IN_VLLM
from megatron_ext.publishing.images import image_caveats
from megatron_ext.publishing.launch_lines import MERGED, with_schedule
from megatron_ext.target.served import ServedTarget

logger = logging.getLogger(__name__)

_SPEEDUP, _SERVING = "## Measured speed-up", "## Serving"
_TRAINED_WITH = "Trained with megatron-eagle, for speculative decoding. It changes none of its target's output."
_ANY_DRAFT = "/path/to/draft"
_NOT_MEASURED = "Not measured. `megatron-eagle evaluate` does that, and `export` then quotes it here."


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
        sections = [
            self._opening(),
            _TRAINED_WITH,
            _verbatim(self._facts()),
            "## Acceptance",
            _verbatim(self.acceptance) if self.acceptance else _NOT_MEASURED,
            *(["## Lineage", _verbatim(self.lineage)] if self.lineage else []),
            self._ending(draft),
        ]
        return "\n\n".join(sections)

    def with_new_advice(self, text: str) -> str:
        """Returns an earlier card's `text`, with its verdict, speed-up and launch commands replaced by this card's."""
        kept = text.partition(f"\n{_SERVING}\n")[0].partition(f"\n{_SPEEDUP}\n")[0]
        middle = "".join(kept.partition(_TRAINED_WITH)[1:])
        return f"{self._opening()}\n\n{middle}\n{self._ending(_ANY_DRAFT)}"

    @property
    def is_recommended(self) -> bool:
        """True unless something is known against serving the draft."""
        return not self.is_beaten and (self.advice is None or self.advice.recommends)

    def reasons(self) -> list[str]:
        """Returns the sentences for or against serving the draft. There are none before an evaluation."""
        said = self.advice.sentences() if self.advice else []
        return [*said, "Its baseline accepts more."] if self.is_beaten else said

    def verdict(self) -> list[str]:
        return self.reasons() if self.is_recommended else [*self.reasons(), "Serving this draft is not recommended."]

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
        if self.advice and self.advice.beaten_by:
            caveats.append(f"# To do without this draft, give vLLM {self.advice.beaten_by.flag}")
        return caveats

    def log_command(self, draft: Path) -> None:
        """Logs the first engine's launch command for the draft in that folder, or why there is none."""
        lines = self._lines(self.target, str(draft.absolute()))
        if command := next((line for line in lines if not line.startswith("#")), None):
            heading = "Serve it with:" if self.is_recommended else "Its launch line:"
            logger.info("%s", "\n".join([*self.verdict(), heading, *self.caveats(), command]))
        else:
            logger.warning("No engine is known to serve this draft:\n%s", "\n".join(lines))

    def _lines(self, target: ServedTarget, draft: str) -> list[str]:
        count, schedule = (self.advice.most_draft_tokens, self.advice.schedule) if self.advice else (0, [])
        lines = self.method.serve_commands(self.spec, target, draft, count or self.num_draft_tokens)
        return [with_schedule(line, schedule) for line in lines]

    def _opening(self) -> str:
        base_model = [f"base_model: {self.target.name}"] if self.target.on_hub else []
        metadata = "\n".join(["---", *base_model, f"tags: [{self.method.name}, speculative-decoding]", "---"])
        return "\n\n".join(filter(None, [metadata, f"# {self.method.title} draft", " ".join(self.verdict())]))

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
