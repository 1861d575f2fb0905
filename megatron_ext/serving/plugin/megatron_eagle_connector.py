"""Extends vLLM's hidden-state connector to its CPU build, and writes a file only for requests that ask for one."""

import copy
import os
from types import SimpleNamespace
from typing import Any

from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import ExampleHiddenStatesConnector
from vllm.platforms import current_platform


class HiddenStatesConnector(ExampleHiddenStatesConnector):
    """A connector that writes hidden states only for requests that have `kv_transfer_params`."""

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return None if current_platform.is_cpu() else super().get_required_kvcache_layout(vllm_config)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        asking = copy.copy(scheduler_output)
        asking.scheduled_new_reqs = [
            request
            for request in scheduler_output.scheduled_new_reqs
            if (request.sampling_params.extra_args or {}).get("kv_transfer_params")
        ]
        return super().build_connector_meta(asking)

    def _submit_async_write(self, pending: Any) -> None:
        """Writes the states synchronously on a CPU, since the original needs CUDA streams and pinned memory.

        Only the CPU build relies on these private members.
        """
        if not current_platform.is_cpu():
            super()._submit_async_write(pending)
        elif self._is_tp_rank_zero:
            blocks = self._kv_cache[pending.block_ids]  # [blocks, layers, tokens of a block, hidden]
            states = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)]
            try:
                save_file({"hidden_states": states.contiguous(), "token_ids": pending.token_ids}, pending.filename)
            finally:
                os.close(self._lock_fds.pop(pending.req_id))
            self._req_copy_events[pending.req_id] = SimpleNamespace(query=lambda: True)
