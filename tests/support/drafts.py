"""A small random draft, with made-up features for it."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.chain_objective import depth_weights, make_batch
from megatron_ext.drafting.fitting import Transitions
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.batch import Features, lay_out
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.kernels import pick
from tests.support.paper import paper_config
from tests.support.reference import dense_loss

SPEC = Eagle3Spec(
    hidden_size=16,
    intermediate_size=24,
    heads=4,
    kv_heads=2,
    head_dim=8,
    eps=1e-5,
    rope={"rope_type": "default", "rope_theta": 100.0},
    max_positions=256,
    target_vocab_size=7,
    vocab_size=5,
    taps=[1, 2, 3],
)
ROPES = [
    SPEC.rope,
    {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64},
    {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
]


def random_draft(spec=SPEC, vocabulary=None):
    if vocabulary is None:
        vocabulary = torch.randperm(spec.target_vocab_size)[: spec.vocab_size].sort().values
    draft = Eagle3Draft(spec, vocabulary)
    for parameter in draft.parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return draft


def random_embedding_and_head(spec=SPEC):
    embedding, head = torch.randn(2, spec.target_vocab_size, spec.hidden_size)
    return EmbeddingAndHead(embedding, Head(head / 2))


def random_conversation(length, spec=SPEC, mask=None):
    """(example, taps, final), with several answers unless a mask is given."""
    if mask is None:
        mask = (torch.rand(length) < 0.25).cumsum(0) % 2 == 1
        mask[0], mask[-1] = False, True
    example = Example(torch.randint(spec.target_vocab_size, (length,)).numpy(), torch.as_tensor(mask).bool().numpy())
    return example, torch.randn(length, len(spec.taps) * spec.hidden_size), torch.randn(length, spec.hidden_size)


def batch_of(conversations, frozen, config, step=None, seed=0, window=None):
    examples, taps, finals = zip(*conversations, strict=True)
    shares = depth_weights([example.mask for example, _, _ in step or conversations], config)
    batch = make_batch([Seeded(example, (seed, len(example.tokens))) for example in examples], shares, config, window)
    final = torch.cat(finals).to(frozen.embedding.device)
    return replace(batch, features=Features(torch.cat(taps), final, frozen.head.top_tokens(final))).to(final.device)


def loss_and_grads(draft, frozen, config, packs, loss_scale=1.0, seed=0):
    """One step's, from its conversations split into `packs`."""
    objective, step = Eagle3Objective(draft, frozen, config), [conversation for pack in packs for conversation in pack]
    draft.zero_grad()
    total = 0.0
    for pack in packs:
        loss = objective(batch_of(pack, frozen, config, step, seed, draft.spec.window), loss_scale).loss
        loss.backward()
        total += loss.item()
    return total, {name: p.grad.float().cpu() for name, p in draft.named_parameters() if p.grad is not None}


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def random_step(seed, shape=None, **settings):
    """(draft, frozen, config, packs), with every option drawn that `settings` doesn't give. `shape` is the spec's."""
    torch.manual_seed(seed)
    flags = {flag: pick([False, True]) for flag in ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")}
    spec = replace(SPEC, rope=pick(ROPES), kv_heads=pick([1, 2, 4]), **flags, **shape or {})
    config = paper_config(
        depth=pick([1, 2, 4, 7]),
        chunk_rows=pick([5, 40, 4096]),
        loss=pick(["cross_entropy", "lk_alpha", "lk_lambda"]),
        freeze_head=pick([False, False, True]),
    )
    packs = [[random_conversation(length, spec) for length in lengths] for lengths in ([19, 2, 33], [3, 11])]
    return random_draft(spec), random_embedding_and_head(), replace(config, **settings), packs


def assert_matches_reference(draft, frozen, config, packs, device="cpu"):
    on_device = EmbeddingAndHead(frozen.embedding.to(device), Head(frozen.head.weight.to(device)))
    loss, grads = loss_and_grads(copy.deepcopy(draft).to(device), on_device, config, packs)
    weights, conversations = widened(draft, frozen, packs)
    expected = dense_loss(draft.spec, weights, draft.vocabulary, frozen.embedding.double(), conversations, config)
    assert_same_step(loss, grads, expected, weights, config)


def widened(draft, frozen, packs):
    """The weights and the conversations, in float64, as a reference takes them."""
    weights = {name: weight.double().requires_grad_() for name, weight in draft.state_dict().items()}
    return weights, [
        (torch.tensor(example.tokens), example.mask, taps.double(), final.double() @ frozen.head.weight.double().T)
        for pack in packs
        for example, taps, final in pack
    ]


def assert_same_step(loss, grads, expected, weights, config):
    expected.backward()
    assert abs(loss - expected.item()) < 1e-5 * expected.item(), (loss, expected)
    assert set(weights) - set(grads) == ({"lm_head.weight"} & set(weights) if config.freeze_head else set())
    for name, grad in grads.items():
        assert relative_error(grad, weights[name].grad) < 1e-5, name


class Watch(TorchDispatchMode):
    """Notes the operations that run, and the largest tensor that any makes."""

    def __init__(self):
        super().__init__()
        self.largest, self.operations = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.add(operation.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def transitions_of(conversations):
    """Each is its tokens, taps and final states."""
    return Transitions.of(
        replace(lay_out([Example(tokens.numpy(), np.ones(len(tokens), bool))]), features=Features(taps, final, tokens))
        for tokens, taps, final in conversations
    )
