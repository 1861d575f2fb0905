"""Reads version 1 of a checkpoint's manifest, which used phrases from error messages as its keys."""

from typing import Any

from megatron_ext.names import looks_public

_SETTINGS = ("draft.freeze_head", "train.seed", "train.global_batch_size")


def from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Converts a version 1 manifest to the current form.

    The first release had only EAGLE-3, and recorded its target only by name.
    """
    identity, course, about = manifest["identity"], dict(manifest["course"]), manifest["about"]
    conversations, _, _, tokens, _, fingerprint = identity["the data (data.train, tokenised)"].split()
    served = {"name": about["target"], "on_hub": looks_public(about["target"])}
    manifest = {"method": "eagle3", "served": served, "scored_by": None, "stalled": False} | manifest
    settings = {key: identity[key] for key in _SETTINGS}
    settings |= {"draft.method": manifest["method"], "optimizer.name": identity["optimizer"]}
    settings |= {"train.max_steps": course.pop("the number of steps"), "precision": course.pop("the precision")}
    return manifest | {
        "vocabulary_digest": identity["the draft's vocabulary"],
        "target_digest": identity["the target (target.name, by its files)"],
        "data": {
            "names": about["data"],
            "weights": identity["the weights in data.train"],
            "conversations": int(conversations),
            "tokens": int(tokens),
            "digest": fingerprint.strip("()"),
        },
        "settings": settings | course,
        "origin": None,
        "changes": [],
        "updater": manifest["engine"],
    }
