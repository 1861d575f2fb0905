"""A draft that was trained on short rows, on the same prompts alone and behind a long document."""

from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch

from benchmarks.workload import Workload, open_workload
from megatron_ext.backends.transformers import TransformersBackend
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.target.decoding import Request, Sampling, TargetDecoder, completions
from megatron_ext.target.model import Target

PROMPTS, DOCUMENT_TOKENS = 24, 7400
_TRIALS = {"the default window": [], "no window": ["draft.window=null"]}


def compare(overrides: list[str], seconds: float, seeds: int, tiny: bool) -> None:
    with open_workload(overrides) as workload:
        short, long = answers(workload, 100 if tiny else DOCUMENT_TOKENS)
    mean = sum(answer.prompt_length for answer in long) // len(long)
    print(f"A chain of 3 on {len(long)} prompts, alone and behind a document ({mean:,} tokens in all):")
    for name, trial in _TRIALS.items():
        for seed in range(seeds):
            with open_workload([*overrides, *trial, f"train.seed={seed}"], seconds) as workload:
                draft = workload.train(seconds).draft
                alone, behind = (workload.acceptance(draft, transcripts) for transcripts in (short, long))
            kept = f"{(behind - 1) / (alone - 1):.2f}" if alone > 1 else "none"
            print(f"  {name}, seed {seed}: {alone:.3f} and {behind:.3f}, which keeps {kept} of the gain", flush=True)


def answers(workload: Workload, document_tokens: int) -> tuple[list[Transcript], list[Transcript]]:
    """Returns answers with and without a long system prompt, which is the start of Python's language reference."""
    session = workload.session
    chat, data = session.chat, session.config.data
    conversations = list(read_conversations(data.eval_sources(), data, lambda conversation: conversation))
    chosen = conversations[:: max(len(conversations) // PROMPTS, 1)][:PROMPTS]
    reference = " ".join(" ".join(topics.values()).split()[:document_tokens])
    document = chat.tokenizer.decode(
        chat.tokenizer.encode(reference, add_special_tokens=False, verbose=False)[:document_tokens]
    )
    system = {"role": "system", "content": document}
    alone = [chat.prompt(one) for one in chosen]
    behind = [chat.prompt(Conversation([system, *one.messages])) for one in chosen]
    target = TransformersBackend(session).target(workload.spec.taps)
    sampling = Sampling(session.config.eval.max_new_tokens, session.stop_ids)
    requests = [Request(index, prompt, sampling, 0, with_states=True) for index, prompt in enumerate(alone)]
    return list(map(Transcript.of, completions(target, requests))), list(_after_one_reading(target, behind, sampling))


def _after_one_reading(target: Target, prompts: Sequence[list[int]], sampling: Sampling) -> Iterator[Transcript]:
    """Yields greedy answers to prompts that share their start, which the target reads once."""
    shared = next(place for place, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    decoder, row = TargetDecoder(target, 1), torch.zeros(1, dtype=torch.long, device=target.device)
    document = decoder.start([prompts[0][:shared]]).aux_hidden_states[0].cpu()
    for prompt in prompts:
        new, answer, taps = prompt[shared:], list[int](), [document]
        while len(answer) < sampling.max_new_tokens and not (answer and answer[-1] in sampling.stop_ids):
            states = decoder.feed(torch.tensor([new], device=target.device))
            new = target.head.top_tokens(states.final[0, -1:]).tolist()
            answer += new
            taps.append(states.aux_hidden_states[0].cpu())
        decoder.keep(row, decoder.slots - shared)
        yield Transcript(len(prompt), prompt + answer, taps)
