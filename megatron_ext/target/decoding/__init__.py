"""Decoding with the target, by continuous batching: a new prompt takes a finished one's slot at once.

`scheduler.py` decides which requests run. A `Runner` holds their keys and values, and runs the target on them.
"""

from megatron_ext.target.decoding.choice import Decoding, choose_decoding, completions
from megatron_ext.target.decoding.padded import TargetDecoder
from megatron_ext.target.decoding.requests import Capacity, Completion, Request
from megatron_ext.target.decoding.sampling import Sampling
from megatron_ext.target.decoding.scheduler import Scheduler

__all__ = [
    "Capacity",
    "Completion",
    "Decoding",
    "Request",
    "Sampling",
    "Scheduler",
    "TargetDecoder",
    "choose_decoding",
    "completions",
]
