"""Searches for the smallest change of layout with which a job fits. No such change alters what is trained."""

import itertools
import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_ext.config import DEVICE_KEYS
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.device import device_of, ranks_on_a_node
from megatron_ext.run.job import Job
from megatron_ext.run.needs import needs_of
from megatron_ext.settings.device import SMALLEST_SIZES, with_open
from megatron_ext.settings.overriding import overridden
from megatron_ext.settings.scale import Devices

type Change = dict[str, Any]

_GPUS_IN_A_NODE, _MOST_NODES = 8, 16
_ROOMY_CARDS = ("h100", "h200", "b200")
_WHOLE_EXPERTS = "--enable-expert-parallel"


@progress("looking for a layout that fits")
def smallest_change(job: Job) -> tuple[Change, Job] | None:
    """Returns the keys with which the job fits with the estimate's error to spare, and the job with those keys.

    The fewest GPUs come first, and then the fewest keys. Another card is the last resort.
    """
    changes = _changes_of_layout(job)
    for card in _cards(job):
        for nodes, per_node in _clusters(job):
            for change in changes:
                if per_node % change.get("engine.tensor_parallel", job.asked.config.engine.tensor_parallel):
                    continue
                if found := _tried(job, card | _cluster_keys(job, nodes, per_node) | change, nodes * per_node):
                    return found
    return None


def _tried(job: Job, change: Change, ranks: int) -> tuple[Change, Job] | None:
    """Returns the changed job if it fits. The change then has the sizes too, if the user had set larger ones."""
    devices = replace(job.scale.devices, ranks=ranks, flops=job.scale.devices.flops / job.scale.devices.ranks * ranks)
    if not _fits_at_its_smallest(job, change, devices):
        return None
    config = overridden(job.asked.config, change)
    changed = Job.of(job.asked.with_config(config), job.data, devices)
    if all(need.surely_fits for need in changed.needs):
        return change, changed
    changed = Job.of(job.asked.with_config(with_open(config)), job.data, devices)
    users_own = [key for key in DEVICE_KEYS if not config.is_open(key)] + ["target.fp8"] * (config.target.fp8 is True)
    lowered = {key: value for key in users_own if (value := changed.session.config.get(key)) != config.get(key)}
    return (change | lowered, changed) if all(need.surely_fits for need in changed.needs) else None


def _fits_at_its_smallest(job: Job, change: Change, devices: Devices) -> bool:
    """Rules most changes out, without the cost of resolving the settings again."""
    session = job.session.with_config(overridden(job.session.config, change | SMALLEST_SIZES | {"target.fp8": False}))
    scale = replace(job.scale, devices=devices)
    needs = needs_of(session, job.spec, scale, device_of(session), generates=bool(job.data.unwritten))
    return all(need.surely_fits for need in needs)


def _cards(job: Job) -> Iterator[Change]:
    yield {}
    config = job.asked.config
    if config.dry_run and job.device.type == "cuda":
        cards = config.plan.known_cards()
        yield from ({"plan.gpu": name} for name in _ROOMY_CARDS if cards[name].usable_bytes > job.device.memory)


def _clusters(job: Job) -> Iterator[tuple[int, int]]:
    """Yields the job's nodes and ranks on each, and then larger numbers of GPUs."""
    per_node = ranks_on_a_node(job.asked)
    nodes = job.scale.devices.ranks // per_node
    yield nodes, per_node
    if job.device.type == "cuda":
        yield from ((nodes, more) for more in (2, 4, _GPUS_IN_A_NODE) if more > per_node)
        powers = (2**power for power in range(_MOST_NODES.bit_length()))
        yield from ((more, max(per_node, _GPUS_IN_A_NODE)) for more in powers if more > nodes)


def _cluster_keys(job: Job, nodes: int, per_node: int) -> Change:
    if nodes * per_node == job.scale.devices.ranks:
        return {}
    more_nodes = {"slurm.nodes": nodes} if nodes != job.asked.config.slurm.nodes else {}
    return more_nodes | {"slurm.gpus_per_node": per_node}


def _changes_of_layout(job: Job) -> list[Change]:
    """Returns each combination of ways to hold the target, the optimizer and the features, the fewest keys first."""
    config = job.asked.config
    sharded_optimizer = {"parallel.name": "distributed_optimizer"} if config.parallel.name == "ddp" else {}
    cache = {"features.cache": "always"} if config.features.cache != "always" and _disk_holds_cache(job) else {}
    ways = [[{}, *filter(None, others)] for others in ([cache], _splits_of_target(job), [sharded_optimizer])]
    return sorted((one | two | three for one, two, three in itertools.product(*ways)), key=len)


def _splits_of_target(job: Job) -> list[Change]:
    config, model = job.asked.config, job.asked.files.config
    if not config.engine.python:
        return [] if config.target.shard or config.features.server else [{"target.shard": True}]
    sizes = [size for size in (1, 2, 4, _GPUS_IN_A_NODE) if model.num_attention_heads % size == 0]
    sizes = [size for size in sizes if size != config.engine.tensor_parallel]
    return [{"engine.tensor_parallel": size} | _flags_for_experts(job, size) for size in sizes]


def _flags_for_experts(job: Job, devices: int) -> Change:
    """vLLM can't split an expert within one of its blocks of FP8 weights, so each device must then hold whole ones."""
    files, args = job.asked.files, job.asked.config.engine.args
    block = (getattr(files.model_config, "quantization_config", None) or {}).get("weight_block_size")
    width = getattr(files.config, "moe_intermediate_size", None)
    cuts_a_block = block and width and width % (devices * block[0])
    return {"engine.args": [*args, _WHOLE_EXPERTS]} if cuts_a_block and _WHOLE_EXPERTS not in args else {}


def _disk_holds_cache(job: Job) -> bool:
    folder = job.asked.config.features_folder.absolute()

    def free_bytes(_: object) -> int:
        return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free

    return job.cache_bytes < job.asked.world.by_leader(free_bytes)
