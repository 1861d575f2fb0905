"""Drafts that a running server must refuse, and a home's link."""

import json
import shutil

import torch
from safetensors.torch import load_file, save


def point(home, draft):
    (home / ".next").symlink_to(draft.relative_to(home))
    (home / ".next").replace(home / "current")


def copy_of(draft, number):
    """Another version in the same home, whose files may be changed."""
    version = draft.parent.with_name(f"{number:04d}")
    return shutil.copytree(draft.parent, version, copy_function=shutil.copyfile) / "draft"


def _tensor(name, change):
    def damage(draft):
        tensors = load_file(draft / "model.safetensors")
        tensors[name] = change(tensors.get(name))
        (draft / "model.safetensors").write_bytes(save({key: one for key, one in tensors.items() if one is not None}))

    return damage


def _key(file, **values):
    return lambda draft: (draft / file).write_text(json.dumps(json.loads((draft / file).read_text()) | values))


def _cut(file):
    return lambda draft: (draft / file).write_bytes((draft / file).read_bytes()[:-9])


def _last_is(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(tensor.numel() - 1), value).view_as(tensor)


DAMAGE = {  # Each with a part of the reason, and the remedy.
    "cut weights": (_cut("model.safetensors"), "cut short", "replace"),
    "cut config": (_cut("config.json"), "config.json is damaged", "replace"),
    "no weights": (lambda draft: (draft / "model.safetensors").unlink(), "can't be read", "retry"),
    "misshapen": (_tensor("norm.weight", lambda one: one[1:]), "its norm.weight is [", "replace"),
    "incomplete": (_tensor("fc.weight", lambda _: None), "fc.weight is missing", "replace"),
    "integers": (_tensor("fc.weight", lambda one: one.int()), "of torch.int32", "replace"),
    "nan": (_tensor("midlayer.self_attn.k_proj.weight", _last_is(float("nan"))), "not finite", "replace"),
    "inf": (_tensor("lm_head.weight", _last_is(float("inf"))), "not finite", "replace"),
    "d2t": (_tensor("d2t", lambda _: torch.full((4,), 10**6)), "its d2t doesn't give", "replace"),
    "an embedding": (_tensor("embed_tokens.weight", lambda _: torch.ones(2, 2)), "the target's own", "restart"),
    "a pickle": (lambda draft: (draft / "mask_embedding.pt").touch(), "no pickle", "restart"),
    "other taps": (
        _key("config.json", eagle_aux_hidden_state_layer_ids=[1, 1, 1]),
        "layer_ids is [1, 1, 1]",
        "restart",
    ),
    "foreign": (_key("../lineage.json", target_digest="another"), "another target", "restart"),
}
