"""Dense float64 attention from its definition, and ragged cases to hold either kernel path against it."""

import numpy as np
import torch

from megatron_ext.kernels.spans import Context, OwnKeys, Spans

# The interpreter rounds to bf16 towards zero, which doubles the usual error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected).norm() <= TOLERANCE[dtype] * (expected.norm() or 1)  # One key gives 0.


def assert_same_function(fast, slow, inputs, device):
    """The outputs, and the gradients of a random mix of them. `slow` gets the same values in float64."""
    dtype, results = inputs[0].dtype, []
    for function, place in ((fast, device), (slow, torch.float64)):
        leaves = [tensor.detach().to(place).requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        mix = torch.Generator().manual_seed(1)
        grads = [torch.randn(output.shape, generator=mix).to(dtype).to(output) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)])
    for found, expected in zip(*results, strict=True):
        assert_close(found.detach(), expected.detach(), dtype)


def dense_attention(query, keys, values, visible, scale=None, soft_cap=None):
    """`visible` is [rows, keys]. Returns the output and the log-sum-exp."""
    keys, values = (tensor.repeat_interleave(query.shape[1] // keys.shape[1], 1) for tensor in (keys, values))
    scores = torch.einsum("rhd,nhd->rhn", query, keys) * (scale or query.shape[2] ** -0.5)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    return torch.einsum("rhn,nhd->rhd", scores.softmax(-1), values), scores.logsumexp(-1)


def visible_keys(first, last, count):
    return torch.tensor([[low <= key <= high for key in range(count)] for low, high in zip(first, last, strict=True)])


def random_spans(lengths, anchors, window=None, block=1):
    """Anchors drawn with replacement, so that some repeat and some conversations get none. Each fills a block."""
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    last = torch.randint(sum(lengths), (anchors,)).sort().values.numpy().repeat(block)
    return np.maximum(starts[last], last - (window or sum(lengths)) + 1), last


def assert_attends_densely(
    attend,
    device,
    lengths,
    anchors,
    heads=(4, 2),
    dim=16,
    dtype=torch.float32,
    window=None,
    sets=2,
    block=1,
    causal=False,
):
    first, last = random_spans(lengths, anchors, window, block)
    rows, tokens, spans = len(last), sum(lengths), Spans.of(first, last, device)
    own = torch.block_diag(*[torch.ones(block, block)] * anchors).bool()
    visible = torch.cat([visible_keys(first, last, tokens), *[own.tril() if causal else own] * sets], 1)

    def fast(query, keys, values, *own):
        return attend(query, Context(keys, values), spans, OwnKeys(*own, block, causal) if sets else None)

    def slow(query, keys, values, own_keys, own_values):
        joined = torch.cat([keys, *own_keys]), torch.cat([values, *own_values])
        return dense_attention(query, *joined, visible)[0]

    shapes = [(rows, heads[0], dim), *[(tokens, heads[1], dim)] * 2, *[(sets, rows, heads[1], dim)] * 2]
    assert_same_function(fast, slow, [torch.randn(shape).to(dtype) for shape in shapes], device)


def pick(options):
    return options[torch.randint(len(options), ())]


def random_attention_case(seed):
    torch.manual_seed(seed)
    block = pick([1, 1, 3, 7])
    return {
        "lengths": pick([[70], [1, 37, 2, 30], [33, 32]]),
        "anchors": pick([1, 23, 40]) // block + 1,
        "heads": pick([(1, 1), (4, 2), (3, 1), (7, 1)]),
        "window": pick([None, None, 1, 5, 40]),
        "sets": pick([0, 1, 3]),
        "block": block,
        "causal": pick([False, True]),
    }
