"""DSpark, DFlash and DFlash 2, one block at a time, from their definitions. Shares no logic with the package."""

import torch
from torch.nn import functional as F

from tests.support.reference import attended, chance, place_in, rms, roped, row_loss, token_weights


def convolved(spec, w, name, side, states, inputs):
    """`side` is 0 before a sublayer and 1 after it. The sublayer's `inputs` give the kernels for both."""
    if not spec.conv_kernel_size:
        return states
    deltas = (inputs @ w[f"{name}.kernel_projection.weight"].T).view(len(inputs), 2, spec.conv_kernel_size, -1)
    kernels = w[f"{name}.base_kernel"][side] + deltas[:, side].repeat_interleave(spec.conv_group_size, -1)
    return torch.stack(
        [
            sum(kernel[back] * states[slot - back] for back in range(min(len(kernel), slot + 1)))
            for slot, kernel in enumerate(kernels)
        ]
    )


def block_states(spec, w, embedding, tokens, taps, anchor, count):
    """[count, hidden]: what the head reads for each of the tokens after `tokens[anchor]`."""
    slots = count if spec.anchor_predicts else count + 1
    hidden = embedding[[int(tokens[anchor]), *[spec.mask_token_id] * (slots - 1)]]
    context = rms(taps[:anchor] @ w["fc.weight"].T, w["hidden_norm.weight"], spec.eps)
    positions = torch.arange(anchor + slots)
    behind = positions[anchor:, None] - positions
    for index in range(spec.layers):
        layer = f"layers.{index}"
        normed = rms(hidden, w[f"{layer}.input_layernorm.weight"], spec.eps)
        inputs = torch.cat([context, convolved(spec, w, f"{layer}.attention_conv", 0, normed, normed)])
        query, key, value = (
            (inputs @ w[f"{layer}.self_attn.{name}_proj.weight"].T).view(len(inputs), -1, spec.head_dim)
            for name in "qkv"
        )
        query = roped(spec, rms(query, w[f"{layer}.self_attn.q_norm.weight"], spec.eps), positions)
        key = roped(spec, rms(key, w[f"{layer}.self_attn.k_norm.weight"], spec.eps), positions)
        visible = behind.abs() < (torch.inf if index in spec.full_layers else spec.window or torch.inf)
        if index in spec.causal_layers:
            visible &= behind >= 0
        mixed = attended(query[anchor:], key, value, visible) @ w[f"{layer}.self_attn.o_proj.weight"].T
        hidden = hidden + convolved(spec, w, f"{layer}.attention_conv", 1, mixed, normed)
        normed = rms(hidden, w[f"{layer}.post_attention_layernorm.weight"], spec.eps)
        inputs = convolved(spec, w, f"{layer}.mlp_conv", 0, normed, normed)
        gate, up, down = (w[f"{layer}.mlp.{name}_proj.weight"].T for name in ("gate", "up", "down"))
        hidden = hidden + convolved(
            spec, w, f"{layer}.mlp_conv", 1, F.silu(inputs @ gate) * (inputs @ up) @ down, normed
        )
    return rms(hidden, w["norm.weight"], spec.eps)[-count:]


def slot_logits(w, head, state, previous):
    logits = w.get("lm_head.weight", head) @ state
    if "markov_head.markov_w1.weight" in w:
        return logits + w["markov_head.markov_w2.weight"] @ w["markov_head.markov_w1.weight"][previous]
    return logits


def selector_scores(w, logits, state, previous):
    """Of every token, whether it is a candidate or not."""
    gate = w["candidate_selector.hidden_projection.weight"] @ state
    before = w["candidate_selector.predecessor_codebook"][previous]
    return logits + w["candidate_selector.successor_codebook"] @ (before * gate)


def ranking(spec, w, logits, state, previous):
    """The tokens that may be drafted, the best first."""
    tokens = logits.argsort(descending=True).tolist()
    if not spec.selector_rank:
        return tokens
    scores = selector_scores(w, logits, state, previous)
    return sorted(tokens[: spec.selector_top_k], key=lambda token: -scores[token].item())


def selector_loss(spec, w, logits, state, previous, label):
    candidates = logits.topk(spec.selector_top_k).indices.tolist()
    if label not in candidates:
        candidates[-1] = label
    return -selector_scores(w, logits, state, previous)[candidates].log_softmax(0)[candidates.index(label)]


def proposal(spec, w, vocabulary, embedding, head, tokens, taps, count):
    """After the last of `tokens`."""
    guesses = [tokens[-1]]
    for state in block_states(spec, w, embedding, tokens, taps, len(tokens) - 1, count):
        logits = slot_logits(w, head, state, guesses[-1])
        guesses.append(int(vocabulary[ranking(spec, w, logits, state, guesses[-1])[0]]))
    return guesses[1:]


def block_loss(spec, w, vocabulary, embedding, head, conversations, config):
    """With every possible anchor. Each conversation is (tokens, mask, taps, the target's logits)."""
    total = divisor = 0.0
    for tokens, mask, taps, target_logits in conversations:
        for anchor in (a for a in range(1, len(tokens) - 1) if mask[a] and mask[a + 1]):
            alive, losses, chances = True, [], []
            for j, state in enumerate(block_states(spec, w, embedding, tokens, taps, anchor, config.guesses)):
                before = anchor + j
                if before + 1 == len(tokens) or not mask[before + 1]:
                    break
                logits, p = slot_logits(w, head, state, tokens[before]), target_logits[before, vocabulary].softmax(-1)
                wanted = place_in(vocabulary, tokens[before + 1])
                loss = row_loss(config.loss, logits, p, wanted)
                if spec.confidence_inputs:
                    inputs = torch.cat([state, w["markov_head.markov_w1.weight"][tokens[before]]])
                    sure = w["confidence_head.proj.weight"][0] @ inputs + w["confidence_head.proj.bias"][0]
                    label = 1 - (p - logits.detach().softmax(-1)).abs().sum() / 2
                    loss = loss + F.binary_cross_entropy(sure.sigmoid(), label)
                if spec.selector_rank and (label := place_in(vocabulary, target_logits[before].argmax())) >= 0:
                    loss = loss + selector_loss(spec, w, logits, state, tokens[before], label)
                losses.append(alive * config.depth_decay**j * loss)
                chances.append(chance(config.loss, logits, p, wanted))
                divisor += config.depth_decay**j
                best = ranking(spec, w, logits, state, tokens[before])[: config.chain_top_k]
                alive &= config.chain_top_k is None or wanted in best
            total += sum(map(torch.mul, losses, token_weights(config.loss, chances)))
    return total / divisor
