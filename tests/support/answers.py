"""The target's answers to a few prompts, through the product's decoder."""

from megatron_ext.target.decoding import Request, completions


def complete(target, prompts, sampling, seeds):
    """Returns the target's answer to each prompt, with its stop token."""
    requests = [Request(index, prompt, sampling, seeds[index]) for index, prompt in enumerate(prompts)]
    answers = {done.request.index: done.tokens for done in completions(target, requests)}
    return [answers[index] for index in range(len(prompts))]
