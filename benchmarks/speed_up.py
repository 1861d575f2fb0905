"""Holds the estimated speed-up against the one that vLLM gives, for one request and for eight, on this machine.

python -m benchmarks.speed_up eval.draft=outputs/quickstart/draft engine.python=.tools/vllm/bin/python
"""

import sys
from dataclasses import replace
from tempfile import TemporaryDirectory

from megatron_ext import api
from megatron_ext.evaluation.answers import answer_prompts
from megatron_ext.evaluation.estimate import Estimator
from megatron_ext.evaluation.measure import load_to_evaluate
from megatron_ext.evaluation.unseen import unseen_prompts
from megatron_ext.hardware.rounds import Server
from megatron_ext.run.session import open_session

_SETTINGS = ["experiment=smollm2_cpu", "eval.max_prompts=16", "eval.max_new_tokens=64", "eval.longest_chain=3"]
_SETTINGS += ["speedup.concurrencies=[1,8]", "speedup.chain_lengths=[3]", "speedup.waves=2", "speedup.repeats=2"]


def compare(settings: list[str]) -> None:
    with open_session(api.load_config([*settings, "engine.python=null"])) as session:
        name = str(session.config.eval.draft)
        draft = load_to_evaluate(session, name)
        answers = answer_prompts(session, draft, unseen_prompts(session, name).prompts, 0.0)
        estimator = Estimator.of(session, answers)
    proposer, measured = estimator.proposer(draft, answers), api.measure_speedup(api.load_config(settings))
    print(estimator.rates, estimator.load, sep="\n")
    for row in measured["rows"]:
        requests, count = row["concurrency"], row["num_draft_tokens"]
        server = Server(estimator.target, estimator.rates, replace(estimator.load, requests=requests))
        rate = "{:.1f} tokens/s ({:.1f} to {:.1f})".format(row["tokens_per_s"], *row["tokens_per_s_range"])
        if not count:
            print(f"{requests} in flight, no draft: {rate}, estimated {server.tokens_per_s():.1f}")
            continue
        ratio, accepted = row["ratio"], row["acceptance_length"]
        estimate = estimator.speed_ups(proposer, requests)[count - 1]
        alike = server.speed_up(proposer.shape, count, accepted)
        print(
            f"  {count} draft tokens: {rate}, {ratio:.2f}x, estimated {estimate:.2f}x ({estimate / ratio - 1:+.0%}); "
            f"{alike:.2f}x ({alike / ratio - 1:+.0%}) from the acceptance length of the timed prompts, "
            f"{accepted:.2f} against {proposer.chains[count - 1].acceptance_length:.2f}"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        compare([*_SETTINGS, f"output_dir={scratch}", *sys.argv[1:]])
