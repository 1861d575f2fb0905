"""Stores and finds `eval.json` and `speedup.json`. Each names its draft and its target by their digests."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.evaluation.advice import advice_from
from megatron_ext.evaluation.prompts import public_group_names
from megatron_ext.evaluation.summary import Summary
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.files import json_text, read_json, require_version
from megatron_ext.monitoring.report import render_report
from megatron_ext.monitoring.spending import hours_spent
from megatron_ext.monitoring.trackers import read_metrics
from megatron_ext.names import public_name
from megatron_ext.publishing.card import ModelCard
from megatron_ext.run.drafts import draft_digest
from megatron_ext.run.folder import EVALUATION, METRICS, REPORT, SPEEDUP, RunFolder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
type Measurement = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """The draft and the target that were measured."""

    draft_digest: str
    target_digest: str

    def is_measured_by(self, measurement: Measurement) -> bool:
        """Returns True if the measurement is of this draft and target.

        Version 1 knew its target only by name, which the card then gives beside the figure.
        """
        same_target = measurement.get("target_digest", self.target_digest) == self.target_digest
        return same_target and measurement.get("draft_digest") == self.draft_digest

    def header(self, draft: str, target: str) -> Measurement:
        names = {"draft": public_name(draft), "target": public_name(target)}
        return {"version": FORMAT_VERSION, **names, **vars(self)}


def store(folder: RunFolder, name: str, measurement: Measurement) -> bool:
    """Stores a measurement, and returns whether it is of the folder's own draft. Another draft's goes in `others`.

    The one that it replaces is kept in `earlier`, if that is of another draft or target.
    """
    subject = Subject(measurement["draft_digest"], measurement["target_digest"])
    has_draft = any(folder.own_draft.glob("model*.safetensors"))
    is_own = not has_draft or draft_digest(folder.own_draft) == subject.draft_digest
    if not is_own:
        name = f"others/{subject.draft_digest}/{name}"
        logger.info("%s holds another draft, so these figures go in %s.", folder.path, folder / name)
    _set_aside_unless_of(subject, folder, name)
    folder.write(name, json_text(measurement))
    return is_own


def measurements_of(subject: Subject, folder: RunFolder) -> dict[str, Measurement]:
    """Returns this subject's measurements, by file name.

    It sets aside any other subject's, and restores this one's if they had been set aside.
    """
    found = {}
    for name in (EVALUATION, SPEEDUP):
        _set_aside_unless_of(subject, folder, name)
        earlier = sorted(folder.earlier.glob(f"{Path(name).stem}-*.json"), key=lambda path: -path.stat().st_mtime)
        places = [folder / name] if (folder / name).exists() else earlier
        if place := next((path for path in places if subject.is_measured_by(_read(path))), None):
            found[name] = _shareable(_read(place))
            if place != folder / name:
                folder.write(name, json_text(found[name]))
    return found


def write_report(folder: RunFolder, measured: dict[str, Measurement], card: ModelCard | None = None) -> None:
    """Writes `report.html`, with the advice and the launch lines of the draft's `card`."""
    rows = list(read_metrics(folder / METRICS)) if (folder / METRICS).exists() else []
    evaluation, speedup = measured.get(EVALUATION), measured.get(SPEEDUP)
    summary = Summary.of(card, advice_from(evaluation, speedup), hours_spent(folder.path))
    page = render_report(folder.path.absolute().name, rows, evaluation, speedup, describe_prompts, summary)
    folder.write(REPORT, page)
    logger.info("Wrote %s.", folder / REPORT)


def _set_aside_unless_of(subject: Subject, folder: RunFolder, name: str) -> None:
    if (folder / name).exists() and not subject.is_measured_by(_read(folder / name)):
        folder.set_aside(name, "was measured on another draft or target")


def _read(path: Path) -> Measurement:
    """Reads a measurement. A damaged file gives an empty one, which matches no draft."""
    try:
        measurement = dict(read_json(path))
    except (ValueError, TypeError):
        logger.warning("%s is damaged.", path)
        return {}
    require_version(measurement.get("version", 1), FORMAT_VERSION, path)
    return measurement


def _shareable(measurement: Measurement) -> Measurement:
    """Returns the measurement without the paths and the text from the data that version 1 held."""
    if measurement.get("version", 1) > 1:
        return measurement
    public = dict(measurement)
    for key in {"draft", "target"} & public.keys():
        public[key] = public_name(public[key])
    if "by_group" in public:
        names = public_group_names(list(public["by_group"]))
        public["by_group"] = {names[group]: figures for group, figures in public["by_group"].items()}
        public["sample"] = None
    if public.get("baseline"):
        public["baseline"] = _shareable(public["baseline"])
    return public
