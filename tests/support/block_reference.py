"""DSpark and DFlash, one block at a time, from their definitions. Shares no logic with the package."""

import torch
from torch.nn import functional as F

from tests.support.reference import after_mlp, attended, chance, place_in, rms, roped, row_loss, token_weights


def block_states(spec, w, embedding, tokens, taps, anchor, count):
    """[count, hidden]: what the head reads for each of the tokens after `tokens[anchor]`."""
    slots = count if spec.anchor_predicts else count + 1
    hidden = embedding[[int(tokens[anchor]), *[spec.mask_token_id] * (slots - 1)]]
    context = rms(taps[:anchor] @ w["fc.weight"].T, w["hidden_norm.weight"], spec.eps)
    positions = torch.arange(anchor + slots)
    behind = positions[anchor:, None] - positions
    for index in range(spec.layers):
        layer = f"layers.{index}"
        inputs = torch.cat([context, rms(hidden, w[f"{layer}.input_layernorm.weight"], spec.eps)])
        query, key, value = (
            (inputs @ w[f"{layer}.self_attn.{name}_proj.weight"].T).view(len(inputs), -1, spec.head_dim)
            for name in "qkv"
        )
        query = roped(spec, rms(query, w[f"{layer}.self_attn.q_norm.weight"], spec.eps), positions)
        key = roped(spec, rms(key, w[f"{layer}.self_attn.k_norm.weight"], spec.eps), positions)
        visible = behind.abs() < (torch.inf if index in spec.full_layers else spec.window or torch.inf)
        if index in spec.causal_layers:
            visible &= behind >= 0
        mixed = attended(query[anchor:], key, value, visible)
        hidden = after_mlp(spec, w, layer, hidden + mixed @ w[f"{layer}.self_attn.o_proj.weight"].T)
    return rms(hidden, w["norm.weight"], spec.eps)[-count:]


def slot_logits(w, head, state, previous):
    logits = w.get("lm_head.weight", head) @ state
    if "markov_head.markov_w1.weight" in w:
        return logits + w["markov_head.markov_w2.weight"] @ w["markov_head.markov_w1.weight"][previous]
    return logits


def proposal(spec, w, vocabulary, embedding, head, tokens, taps, count):
    """After the last of `tokens`."""
    guesses = [tokens[-1]]
    for state in block_states(spec, w, embedding, tokens, taps, len(tokens) - 1, count):
        guesses.append(int(vocabulary[slot_logits(w, head, state, guesses[-1]).argmax()]))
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
                losses.append(alive * config.depth_decay**j * loss)
                chances.append(chance(config.loss, logits, p, wanted))
                divisor += config.depth_decay**j
                alive &= config.chain_top_k is None or wanted in logits.topk(config.chain_top_k).indices
            total += sum(map(torch.mul, losses, token_weights(config.loss, chances)))
    return total / divisor
