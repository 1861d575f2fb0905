"""The EAGLE-3 loss, slowly and densely, from its definition. Shares no logic with the package."""

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half


def rms(x, weight, eps):
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight


def dense_logits(spec, w, embedding, tokens, taps, depth):
    """Every slot of one conversation at every depth: [depth, tokens, draft vocabulary]."""
    length = len(tokens)
    rope = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=spec.head_dim, max_position_embeddings=spec.max_positions, rope_parameters=dict(spec.rope))
    )
    if spec.norm_before_fc:
        taps = rms(taps, w["input_norm.weight"], spec.eps)
    if spec.fc_norm:
        taps = torch.cat([rms(x, w[f"fc_norm.{i}.weight"], spec.eps) for i, x in enumerate(taps.chunk(3, -1))], -1)
    feature = taps @ w["fc.weight"].T
    padded = torch.cat([tokens, tokens.new_zeros(depth)])
    keys, values, masks, logits = [], [], [], []
    for k in range(depth):
        normed = rms(feature, w["midlayer.hidden_norm.weight"], spec.eps)
        embedded = rms(embedding[padded[k + 1 : k + 1 + length]], w["midlayer.input_layernorm.weight"], spec.eps)
        joined = torch.cat([embedded, normed], -1)
        query, key, value = (
            (joined @ w[f"midlayer.self_attn.{name}_proj.weight"].T).view(length, -1, spec.head_dim) for name in "qkv"
        )
        cos, sin = (part[0, :, None] for part in rope(feature, torch.arange(k, k + length)[None]))
        query, key = (x * cos + rotate_half(x) * sin for x in (query, key))
        keys.append(key.repeat_interleave(spec.heads // spec.kv_heads, 1))
        values.append(value.repeat_interleave(spec.heads // spec.kv_heads, 1))
        masks.append(torch.eye(length) if k else torch.ones(length, length).tril())
        scores = torch.einsum("qhd,khd->hqk", query, torch.cat(keys)) / spec.head_dim**0.5
        shares = scores.masked_fill(torch.cat(masks, 1) == 0, -torch.inf).softmax(-1)
        attended = torch.einsum("hqk,khd->qhd", shares, torch.cat(values)).flatten(1)
        hidden = (normed if spec.norm_before_residual else feature) + attended @ w["midlayer.self_attn.o_proj.weight"].T
        inner = rms(hidden, w["midlayer.post_attention_layernorm.weight"], spec.eps)
        gate, up = (inner @ w[f"midlayer.mlp.{name}_proj.weight"].T for name in ("gate", "up"))
        hidden = hidden + (gate * gate.sigmoid() * up) @ w["midlayer.mlp.down_proj.weight"].T
        output = rms(hidden, w["norm.weight"], spec.eps)
        logits.append(output @ w["lm_head.weight"].T)
        feature = output if spec.norm_output else hidden
    return torch.stack(logits)


def row_loss(kind, logits, p):
    entropy = -(p * logits.log_softmax(-1)).sum()
    rate = torch.minimum(p, logits.softmax(-1)).sum()
    blend = torch.exp(-3 * rate.detach())
    return {"cross_entropy": entropy, "lk_alpha": -rate.log(), "lk_lambda": blend * entropy + (1 - blend) * (1 - rate)}[
        kind
    ]


def dense_loss(spec, weights, vocabulary, embedding, conversations, config):
    """Each conversation is (tokens, mask, taps, the target's logits)."""
    sums, counts = [0.0] * config.depth, [0] * config.depth
    for tokens, mask, taps, target_logits in conversations:
        logits = dense_logits(spec, weights, embedding, tokens, taps, config.depth)
        for t in range(len(tokens)):
            alive = True
            for k in range(config.depth):
                supervised = t + k + 1 < len(tokens) and bool(mask[t + k + 1])
                counts[k] += supervised
                alive = supervised and (alive or config.chain_top_k is None)
                if alive:
                    label = target_logits[t + k + 1]
                    p = label[vocabulary].softmax(-1)
                    sums[k] = sums[k] + row_loss(config.loss, logits[k, t], p)
                    alive = label.argmax() in vocabulary[logits[k, t].topk(config.chain_top_k or 1).indices]
    decays = [config.depth_decay**k for k in range(config.depth)]
    return sum(d / sum(decays) * total / max(n, 1) for d, total, n in zip(decays, sums, counts, strict=True))
