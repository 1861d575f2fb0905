"""The EAGLE-3 loss, slowly and densely, from its definition. Shares no logic with the package."""

import math

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half


def rms(x, weight, eps):
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight


def roped(spec, x, positions):
    """[rows, heads, head_dim]"""
    sizes = {"head_dim": spec.head_dim, "max_position_embeddings": spec.max_positions}
    rope = LlamaRotaryEmbedding(LlamaConfig(**sizes, rope_parameters=dict(spec.rope)))
    cos, sin = (part[0, :, None] for part in rope(x, positions[None]))
    return x * cos + rotate_half(x) * sin


def attended(query, keys, values, visible):
    keys, values = (x.repeat_interleave(query.shape[1] // keys.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query, keys) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values).flatten(1)


def after_mlp(spec, w, layer, hidden):
    inner = rms(hidden, w[f"{layer}.post_attention_layernorm.weight"], spec.eps)
    gate, up = (inner @ w[f"{layer}.mlp.{name}_proj.weight"].T for name in ("gate", "up"))
    return hidden + (gate * gate.sigmoid() * up) @ w[f"{layer}.mlp.down_proj.weight"].T


def dense_logits(spec, w, embedding, tokens, taps, depth):
    """Every slot of one conversation at every depth: [depth, tokens, draft vocabulary]."""
    length, layers = len(tokens), ["midlayer", *(f"layers.{index}" for index in range(1, spec.layers))]
    if spec.norm_before_fc:
        taps = rms(taps, w["input_norm.weight"], spec.eps)
    if spec.fc_norm:
        parts = taps.split(spec.hidden_size, -1)
        taps = torch.cat([rms(x, w[f"fc_norm.{i}.weight"], spec.eps) for i, x in enumerate(parts)], -1)
    feature = taps @ w["fc.weight"].T
    padded = torch.cat([tokens, tokens.new_zeros(depth)])
    keys, values, masks, places, logits = {name: [] for name in layers}, {name: [] for name in layers}, [], [], []
    for k in range(depth):
        masks.append(torch.eye(length) if k else torch.ones(length, length).tril())
        places.append(torch.arange(k, k + length))
        visible = (torch.cat(masks, 1) > 0) & (places[-1][:, None] - torch.cat(places) < (spec.window or torch.inf))
        normed = rms(feature, w["midlayer.hidden_norm.weight"], spec.eps)
        embedded = rms(embedding[padded[k + 1 : k + 1 + length]], w["midlayer.input_layernorm.weight"], spec.eps)
        hidden = normed if spec.norm_before_residual else feature
        for layer in layers:
            inputs = torch.cat([embedded, normed], -1)
            if layer != "midlayer":
                inputs = rms(hidden, w[f"{layer}.input_layernorm.weight"], spec.eps)
            query, key, value = (
                (inputs @ w[f"{layer}.self_attn.{name}_proj.weight"].T).view(length, -1, spec.head_dim)
                for name in "qkv"
            )
            keys[layer].append(roped(spec, key, places[-1]))
            values[layer].append(value)
            mixed = attended(roped(spec, query, places[-1]), torch.cat(keys[layer]), torch.cat(values[layer]), visible)
            hidden = after_mlp(spec, w, layer, hidden + mixed @ w[f"{layer}.self_attn.o_proj.weight"].T)
        output = rms(hidden, w["norm.weight"], spec.eps)
        logits.append(output @ w["lm_head.weight"].T)
        feature = output if spec.norm_output else hidden
    return torch.stack(logits)


def row_loss(kind, logits, p, wanted=-1):
    """`wanted` is the right token's place in the draft's vocabulary, or -1 if it has none."""
    q = logits.softmax(-1)
    entropy, hard = -(p * q.log()).sum(), -q[wanted].log() * (wanted >= 0)
    rate = torch.minimum(p, q).sum()
    blend = torch.exp(-3 * rate.detach())
    return {
        "cross_entropy": entropy,
        "lk_alpha": -rate.log(),
        "lk_lambda": blend * entropy + (1 - blend) * (1 - rate),
        "hard_cross_entropy": hard,
        "dpace": hard,
        "dpal": entropy,
        "dspark": 0.1 * hard + 0.9 * (p - q).abs().sum(),
    }[kind]


def chance(kind, logits, p, wanted):
    """The smoothed chance that this draft token is accepted."""
    q = logits.detach().softmax(-1)
    return 0.5 + 0.5 * q[wanted] * (wanted >= 0) if kind == "dpace" else 0.3 + 0.7 * torch.minimum(p, q).sum()


def token_weights(kind, chances):
    """Each token's weight in one chain: 1, or the summed chances of the prefixes that include it."""
    prefixes = [math.prod(chances[: last + 1]) for last in range(len(chances))]
    return [sum(prefixes[token:]) if kind in ("dpace", "dpal") else 1 for token in range(len(chances))]


def place_in(vocabulary, token):
    return vocabulary.tolist().index(int(token)) if token in vocabulary else -1


def dense_loss(spec, weights, vocabulary, embedding, conversations, config):
    """Each conversation is (tokens, mask, taps, the target's logits)."""
    sums, counts = [0.0] * config.guesses, [0] * config.guesses
    for tokens, mask, taps, target_logits in conversations:
        logits = dense_logits(spec, weights, embedding, tokens, taps, config.guesses)
        for t in range(len(tokens)):
            alive, losses, chances = True, {}, []
            for k in range(config.guesses):
                supervised = t + k + 1 < len(tokens) and bool(mask[t + k + 1])
                counts[k] += supervised
                alive = supervised and (alive or config.chain_top_k is None)
                if alive:
                    label = target_logits[t + k + 1]
                    p = label[vocabulary].softmax(-1)
                    row = config.loss, logits[k, t], p, place_in(vocabulary, label.argmax())
                    losses[k] = row_loss(*row)
                    chances.append(chance(*row))
                    alive = label.argmax() in vocabulary[logits[k, t].topk(config.chain_top_k or 1).indices]
            for (k, loss), weight in zip(losses.items(), token_weights(config.loss, chances), strict=True):
                sums[k] = sums[k] + weight * loss
    decays = [config.depth_decay**k for k in range(config.guesses)]
    return sum(d / sum(decays) * total / max(n, 1) for d, total, n in zip(decays, sums, counts, strict=True))
