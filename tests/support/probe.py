"""Prints what a recipe would find under Slurm, without importing torch. A job named stops-twice waits for signals."""

import json
import os
import time

from megatron_ext.recipes.launch import logged_exit

from megatron_ext.errors import Interrupted
from megatron_ext.slurm.environment import find_placement
from megatron_ext.training.preemption import StopRequest

WATCHED = {"MINE", "RANK", "SLURM_CPU_BIND", "SLURM_GPUS", "SLURM_MEM_PER_NODE", "SLURM_PTY_PORT"}

with logged_exit(), StopRequest().listening() as stop:
    found = vars(find_placement()) | {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "time": time.time()}
    found |= {"cores": sorted(os.sched_getaffinity(0)), "threads": os.environ.get("OMP_NUM_THREADS")}
    print("probed", json.dumps(found | {"variables": sorted(WATCHED & set(os.environ))}), flush=True)
    if os.environ["SLURM_JOB_NAME"] == "stops-twice" and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
        while not stop.reason():
            time.sleep(0.05)
        raise Interrupted(stop.reason())
