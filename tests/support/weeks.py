"""Weeks of logs that a tiny target really wrote, as vLLM gives them with return_token_ids."""

import functools
import random

from safetensors.torch import load_file, save_file

from megatron_ext import api
from megatron_ext.target.decoding import Sampling
from tests.support.answers import complete
from tests.support.targets import byte_tokenizer, load_target, save_target, write_lines

ANSWER_TOKENS = 12
SMALL = [f"eval.max_new_tokens={ANSWER_TOKENS}", f"generate.max_new_tokens={ANSWER_TOKENS}", "eval.longest_chain=3"]
SMALL += ["data.held_out=0.3", "train.max_steps=20", "train.global_batch_size=8", "draft.attention_init=random"]
SMALL += ["optimizer.lr=1e-2", "log.tensorboard=false", "parallel.device=cpu", "data.workers=1"]
RUINOUS = ["optimizer.lr=30", "train.max_steps=3"]
WELL_TRAINED = "train.max_steps=30"
"""It then accepts over 2. A ruined draft accepts from 1.0 to 1.6, as the processor's rounding has it."""


def predictable_target(folder, seed=3, **changes):
    """Its next token mostly follows from its last few, which a draft learns in a few steps."""
    save_target(folder, seed=seed, **{"initializer_range": 0.04, **changes})
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] *= 30  # It is as sure of itself as a real model.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def calls(target, week, count=60, temperature=0, model="served", letters="abcdefgh "):
    generator = random.Random(week)
    asked = [f"week {week} " + "".join(generator.choices(letters, k=6)) for _ in range(count)]
    return answered(target, [[{"role": "user", "content": question}] for question in asked], temperature, model)


def answered(target, chats, temperature=0, model="served"):
    prompts = byte_tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    sampling = Sampling(ANSWER_TOKENS, set(), temperature)
    answers = complete(load_target(target, []), prompts, sampling, range(len(chats)))
    message = {"role": "assistant", "content": "..."}  # A random model's bytes are no text.
    return [
        {
            "request": {"model": model, "messages": chat, "temperature": temperature},
            "response": {
                "prompt_token_ids": prompt,
                "choices": [{"message": message, "token_ids": answer, "finish_reason": "length"}],
            },
        }
        for chat, prompt, answer in zip(chats, prompts, answers, strict=True)
    ]


class Site:
    """A target, its folder of logs, and a home."""

    def __init__(self, folder, target):
        self.target, self.logs, self.home = target, folder / "logs", folder / "home"
        self.logs.mkdir(parents=True, exist_ok=True)

    @property
    def settings(self):
        return [*SMALL, f"target.name={self.target}", f"data.train={self.logs}", f"output_dir={self.home}"]

    def log(self, week, rows=None, **options):
        return write_lines(self.logs / f"week-{week}.jsonl", rows or calls(self.target, week, **options))

    def refresh(self, *more):
        return api.refresh(api.load_config([*self.settings, *more]))

    def roll_back(self):
        return api.rollback(api.load_config([f"output_dir={self.home}"]))

    @property
    def weights(self):
        return (self.home / "current" / "model.safetensors").read_bytes()

    def kept_text(self, pattern="*"):
        return "".join(path.read_text() for path in self.home.glob(f"text/*/{pattern}.jsonl"))
