"""Lets SGLang's wheel, whose compiled CPU kernels are not published, speculate on a CPU. Import it before sglang.

It changes which kernels run, and no model, loader, draft worker or attention metadata. docs/testing.md lists it all.
"""

import importlib
import inspect
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")

import torch

FLAGS = """--device cpu --attention-backend triton --triton-attention-num-kv-splits 1 --disable-overlap-schedule
--disable-decode-cuda-graph --disable-prefill-cuda-graph --grammar-backend none --skip-server-warmup
--max-total-tokens 2048 --max-running-requests 8""".split()  # noqa: SIM905

# Told that they are not on a CPU, these take their Triton kernels. The first two have those only for Intel's GPUs.
AS_ON_AN_XPU = ["kernels.ops.speculative.cache_locs", "kernels.ops.speculative.spec_tree"]
AS_ON_A_GPU = ["kernels.ops.speculative.eagle", "kernels.ops.kvcache.cache_move", "srt.mem_cache.allocation"]
AS_ON_A_GPU += ["srt.speculative.eagle_utils", "srt.speculative.eagle_worker_common"]


def sglang(name):
    return importlib.import_module(f"sglang.{name}")


def allow_importing_the_compiled_kernels():
    def kernel(name):
        def absent(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name} is not published for a CPU.")

        if name.endswith("_cpu"):
            return absent
        raise AttributeError(name)

    package = sys.modules["sgl_kernel"] = ModuleType("sgl_kernel")
    package.__spec__, package.__getattr__ = ModuleSpec("sgl_kernel", None), kernel


def interpret_the_triton_kernels():
    torch.Tensor.record_stream = lambda *_: None
    for name in AS_ON_AN_XPU + AS_ON_A_GPU:
        sglang(name)._is_cpu = False
    for name in AS_ON_AN_XPU:
        sglang(name)._is_xpu = True


def allow_deepseeks_mtp_head():
    """It waits for a GPU after taking the target's embedding."""
    torch.cuda.synchronize = lambda *_: None


def allow_block_drafters():
    """Their checks of the arguments refuse a CPU by its name."""
    checks = sglang("srt.arg_groups.speculative_hook")
    true_view = checks.resolving_view

    class ViewOfAnXpu:
        device = "xpu"

        def __init__(self, arguments):
            self._view = true_view(arguments)

        def __getattr__(self, name):
            return getattr(self._view, name)

    for name in ("_handle_dflash", "_handle_dspark"):
        setattr(checks, name, patch.object(checks, "resolving_view", ViewOfAnXpu)(getattr(checks, name)))


def attention(call, queries, keys, values, visible=None):
    """All are [tokens, heads, head_dim]."""
    keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * call.sm_scale
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        total = total.logaddexp(call.sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


def extend_in_torch(call):
    for row in range(len(call.qo_indptr) - 1):
        new = slice(call.qo_indptr[row], call.qo_indptr[row + 1])
        cached = call.kv_indices[call.kv_indptr[row] : call.kv_indptr[row + 1]]
        keys, values = call.k_extend[new], call.v_extend[new]
        if len(cached):  # With none, latent attention gives a cache of another shape.
            keys, values = torch.cat([call.k_buffer[cached], keys]), torch.cat([call.v_buffer[cached], values])
        places = torch.arange(len(keys))
        behind = places[len(cached) :, None] - places
        visible = (behind >= 0) | (not call.is_causal)
        if call.custom_mask is not None:
            mask = call.custom_mask[call.mask_indptr[row] : call.mask_indptr[row + 1]].view(len(behind), -1)
            visible[:, len(cached) :] = mask[:, -len(behind) :]
        if has_window(call):
            visible &= behind.abs() <= call.sliding_window_size
        call.o_extend[new] = attention(call, call.q_extend[new], keys, values, visible)


def decode_in_torch(call):
    for row, query in enumerate(call.q):
        listed = call.kv_indices[call.kv_indptr[row] : call.kv_indptr[row + 1]]
        call.o[row] = attention(call, query[None], call.k_buffer[listed], call.v_buffer[listed])[0]


def has_window(call):
    return (getattr(call, "sliding_window_size", None) or 0) > 0


def hasten(module, name, in_torch):
    """The interpreter takes minutes over attention. With INTERPRET_WINDOWS set, it keeps the layers with a window."""
    kernel = getattr(module, name)
    signature = inspect.signature(kernel)

    def dispatch(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        call = SimpleNamespace(**bound.arguments)
        if call.logit_cap or (has_window(call) and "INTERPRET_WINDOWS" in os.environ):
            return kernel(*arguments, **options)
        return in_torch(call)

    setattr(module, name, dispatch)


allow_importing_the_compiled_kernels()
interpret_the_triton_kernels()
allow_deepseeks_mtp_head()
allow_block_drafters()
hasten(sglang("kernels.ops.attention.extend_attention"), "extend_attention_fwd", extend_in_torch)
hasten(sglang("kernels.ops.attention.decode_attention"), "decode_attention_fwd", decode_in_torch)
