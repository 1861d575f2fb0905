"""Chooses the back end from the config. No other module asks what runs the target."""

from megatron_ext.backends.base import Host, TargetBackend
from megatron_ext.backends.transformers import TransformersBackend
from megatron_ext.backends.vllm import UsersAnswers, UsersStates, VllmBackend


def choose_backend(host: Host) -> TargetBackend:
    config = host.config
    ours = VllmBackend(host) if config.engine.python else TransformersBackend(host)
    return TargetBackend(
        reader=UsersStates(host) if config.features.server else ours,
        writer=UsersAnswers(host) if config.generate.server else ours,
    )
