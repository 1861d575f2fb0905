"""Loads new weights into a worker's draft, in place. This is the module that knows the worker's insides."""

import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .drafts import Slot
from .errors import Refusal
from .snapshot import Snapshot

logger = logging.getLogger("vllm.megatron_eagle")

_RELOAD = "vllm.model_executor.model_loader.reload"


def _from_vllm(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"This vLLM has no {name}, so megatron-eagle can't replace its draft safely. It knows vLLM 0.32 to 0.36. "
            "Install one of those, or serve with the plain command on the draft's card."
        ) from error


# vLLM imports this module before it loads any weights, so an unknown release is refused at once.
_from_vllm("vllm.v1.worker.gpu_worker:Worker.get_draft_model")
_from_vllm("vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async")
_from_vllm(f"{_RELOAD}:initialize_layerwise_reload")
_from_vllm(f"{_RELOAD}:finalize_layerwise_reload")
_reload = _from_vllm(_RELOAD)
_layerwise_info = _from_vllm(f"{_RELOAD}.layerwise:get_layerwise_info")
_current_config = _from_vllm("vllm.config:set_current_vllm_config")
_pipeline = _from_vllm("vllm.distributed:get_pp_group")
_GROUPS = [_from_vllm(f"vllm.distributed:get_{name}_group") for name in ("tp", "pcp")]
"""The workers of these groups run one draft together."""
_IS_OLD = not hasattr(_reload, "start_reload")
"""True for vLLM 0.32, which has only the layerwise reload, and doesn't rebuild what it derives from the weights."""


class ServedDraft:
    """The part of the draft that one worker holds. Under pipeline parallelism, only the last stage has any."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._config = worker, worker.vllm_config
        _require_reloadable(self._config)
        self._model: Any = worker.get_draft_model() if _pipeline().is_last_rank else nn.Module()
        if self._model is None:
            raise Refusal("vLLM's model runner doesn't give its draft", "restart")
        targets = set(worker.get_model().modules())
        modules = dict(self._model.named_modules(remove_duplicate=False))
        self._own = {name: module for name, module in self._model.named_modules() if module not in targets}
        borrowed = {name.rpartition(".")[2] for name, module in modules.items() if module in targets}
        self.slot = Slot(self._config.model_config.dtype, self._config.model_config.get_vocab_size(), borrowed)
        self._fused: Any = next((m for m in self._own.values() if hasattr(m, "_build_fused_kv_buffers")), None)
        """A block drafter's module that keeps its layers' K and V projections in one more matrix."""

    def load(self, tensors: Mapping[str, Tensor], is_rehearsal: bool) -> None:
        """Loads the tensors on all the workers that run this draft together, or on none.

        They would otherwise propose different tokens, and feed the target's shards different text. A rehearsal loads
        the served draft again, which must change no bit.
        """
        snapshot, failure = None, None
        try:
            self._synchronize()
            self._unfuse_on_a_cpu()
            snapshot = Snapshot(self._own)
            if _pipeline().is_last_rank:
                self._load(tensors, snapshot, is_rehearsal)
        except Exception as error:
            logger.exception("The draft's load failed, and is undone.")
            failure = f"{type(error).__name__}: {error}"
        if _true_on_all(failure is None):
            self._update_speculator()
            return
        if snapshot:
            snapshot.restore()
            for module in self._own.values():
                _layerwise_info(module).reset()
        raise Refusal(f"its load failed ({failure or 'on another worker'}), and was undone", "restart")

    @torch.no_grad()
    def _load(self, tensors: Mapping[str, Tensor], snapshot: Snapshot, is_rehearsal: bool) -> None:
        with _current_config(self._config), self._guarded(), self._reloading():
            self._model.load_weights(iter(tensors.items()))
        if _IS_OLD:
            self._rebuild_derived()
        snapshot.keep_addresses()
        snapshot.require_finite()
        if is_rehearsal and (changed := snapshot.first_changed()):
            raise RuntimeError(f"{changed} is not what vLLM loaded, so the draft may have changed during the start")
        self._synchronize()

    @contextmanager
    def _reloading(self) -> Iterator[None]:
        """Makes the modules take a checkpoint's weights, which vLLM then shards, quantises and packs as at a start."""
        config = self._config.speculative_config.draft_model_config
        (_reload.initialize_layerwise_reload if _IS_OLD else _reload.start_reload)(self._model)
        try:
            yield
        finally:
            if _IS_OLD:
                _reload.finalize_layerwise_reload(self._model, config)
            else:
                _reload.finish_reload(self._model, config, self._worker.device)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Keeps vLLM's reload to the draft's own modules, and to the tensors that were checked."""
        with ExitStack() as stack:
            stack.enter_context(_shadowed(self._model, "modules", lambda: iter(self._own.values())))
            # It would look for a pickle in `current` and, if that is gone, on the hub.
            stack.enter_context(_shadowed(self._model, "_read_mask_embedding", lambda: None))
            if _IS_OLD and self._fused:  # It would run while some of its inputs are on the meta device.
                stack.enter_context(_shadowed(self._fused, "_build_fused_kv_buffers", lambda: None))
            layerwise = logging.getLogger(f"{_RELOAD}.layerwise")
            layerwise.addFilter(_is_no_false_alarm)
            stack.callback(layerwise.removeFilter, _is_no_false_alarm)
            yield

    def _rebuild_derived(self) -> None:
        """Does what vLLM 0.32 does with the weights at a start, but not in a reload."""
        if self._fused:
            self._fused._build_fused_kv_buffers()
            self._unfuse_on_a_cpu()
        for module in self._own.values() if self._worker.device.type == "cpu" else []:
            method: Any = getattr(module, "quant_method", None)
            if type(method).__name__ == "UnquantizedFusedMoEMethod":
                method.moe_kernel.fused_experts.process_weights_after_loading(module)  # It packs the experts.

    def _unfuse_on_a_cpu(self) -> None:
        """Makes a block drafter use each layer's own projection, since the CPU build keeps no weights to fuse."""
        if self._fused and self._worker.device.type == "cpu":
            self._fused._fused_kv_weight = self._fused._fused_kv_bias = None

    @torch.inference_mode()
    def _update_speculator(self) -> None:
        """Updates the copy of `d2t` with which DSpark samples from a pruned vocabulary."""
        speculator: Any = getattr(self._worker.model_runner, "speculator", None)
        if (columns := getattr(speculator, "_d2t_scatter_index", None)) is not None:
            torch.arange(len(columns), out=columns).add_(self._model.draft_id_to_target_id)
            speculator._draft_scatter_buf.fill_(float("-inf"))

    def _synchronize(self) -> None:
        if self._worker.device.type != "cpu":  # The last step may still run, and on other streams.
            torch.accelerator.synchronize()


def _require_reloadable(config: Any) -> None:
    speculation, offloading = config.speculative_config, config.offload_config
    obstacles = {
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--enable-eplb": config.parallel_config.enable_eplb,
        "offloaded weights": offloading.uva.cpu_offload_gb or offloading.prefetch.offload_group_size,
        **{key: getattr(speculation, key, None) for key in ("draft_lm_head_quantization", "prefill_context_kv_only")},
    }
    if obstacle := next((name for name, is_set in obstacles.items() if is_set), None):
        raise Refusal(f"vLLM moves or frees weights with {obstacle}", "restart")


def _true_on_all(is_true: bool) -> bool:
    flag = torch.tensor(int(is_true), device="cpu")
    for group in (get_group() for get_group in _GROUPS):
        if group.world_size > 1:
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(flag)


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """Returns False for vLLM's warning about a module that no checkpoint has weights for, such as RoPE's."""
    return "Failed to load weights" not in str(record.msg)


@contextmanager
def _shadowed(module: nn.Module, name: str, method: Callable[[], Any]) -> Iterator[None]:
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
