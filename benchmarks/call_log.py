"""What logging costs a vLLM server. The target is tiny, so that the cost shows.

One server has the plugin, and one doesn't. The first is also timed with `X-Draft-Log: off`, which leaves out any
difference between two processes. The log's own CPU time for each call is then measured without vLLM.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import httpx
import psutil
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.plugin.megatron_eagle_live.call_log import CallLog
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings
from megatron_ext.serving.plugin.megatron_eagle_live.tap import Outputs, Tap
from megatron_ext.serving.process import MODEL_NAME, EngineProcess, Launch

WORDS = [f"w{number}" for number in range(1024)]
PROMPT_TOKENS, ANSWER_TOKENS, AT_ONCE = 512, 64, 16
PATH = "/v1/chat/completions"
LOGGED, OPTED_OUT, PLAIN = "logged", "opted out", "no plugin"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.call_log", description=__doc__)
    parser.add_argument("python", help="the Python that has vLLM")
    parser.add_argument("--seconds", type=float, default=100, help="for all the rounds")
    parser.add_argument("--calls", type=int, default=32, help="of each kind in a round")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        timings = time_servers(Path(folder), arguments.python, arguments.seconds, arguments.calls)
        cost = cpu_of_a_call(Path(folder) / "alone")
    seconds = {name: [timing.seconds for timing in rounds] for name, rounds in timings.items()}
    call = statistics.median(seconds[PLAIN]) / arguments.calls
    print(f"{PROMPT_TOKENS} + {ANSWER_TOKENS} tokens, streamed, {AT_ONCE} at once, {len(seconds[PLAIN])} rounds")
    for name, rounds in timings.items():
        wall, cpu = (statistics.median(values) / arguments.calls for values in zip(*rounds, strict=True))
        print(f"{name}: {1 / wall:.1f} calls/s, and {1e3 * cpu:.1f} ms of vLLM's CPU time a call")
    for other in (PLAIN, OPTED_OUT):
        ratios = [theirs / ours for theirs, ours in zip(seconds[other], seconds[LOGGED], strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"throughput, {LOGGED} against {other}: {statistics.geometric_mean(ratios):.3f} +- {error:.3f} (s.e.)")
    print(f"the log's CPU time: {1e6 * cost:.0f} us a call, {cost / call:.2%} of the server's time for one")


def save_tiny_target(folder: Path) -> None:
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[0].content }}").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)


def new_body() -> bytes:
    messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=PROMPT_TOKENS))}]
    sampling = {"temperature": 0, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    return json.dumps({"model": MODEL_NAME, "messages": messages, **sampling}).encode()


def time_servers(folder: Path, python: str, budget_s: float, calls: int) -> dict[str, list[Timing]]:
    """Returns each kind's timings. The order changes from round to round, and the first round is left out."""
    save_tiny_target(folder / "target")
    os.environ.update(Settings(folder).as_environment())
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    flags = [str(folder / "target"), "--dtype=float32", "--enforce-eager", "--disable-uvicorn-access-log"]
    plugin = ["--middleware=megatron_eagle_live.middleware.Middleware"]
    with ExitStack() as stack:
        engines = []
        for more in (plugin, []):
            engines.append(EngineProcess(EngineConfig(python), Launch(flags + more), folder / f"{len(more)}.log"))
            stack.callback(engines[-1].stop)
        for engine in engines:
            engine.wait_until_ready(lambda: None)
        client = stack.enter_context(httpx.Client(timeout=600, trust_env=False))
        kinds = [(LOGGED, engines[0], "on"), (OPTED_OUT, engines[0], "off"), (PLAIN, engines[1], "off")]
        timings: dict[str, list[Timing]] = {name: [] for name, _, _ in kinds}
        deadline = time.monotonic() + budget_s
        while time.monotonic() < deadline or len(timings[PLAIN]) < 3:
            for name, engine, choice in random.sample(kinds, len(kinds)):
                timings[name].append(time_calls(client, engine.url, choice, calls))
    logged = sum(path.read_bytes().count(b"\n") for path in Settings(folder).logs.iterdir())
    assert logged == calls * len(timings[LOGGED]), f"Only {logged} calls were logged."
    return {name: times[1:] for name, times in timings.items()}


def time_calls(client: httpx.Client, url: str, choice: str, calls: int) -> Timing:
    headers, bodies = {"Content-Type": "application/json", "X-Draft-Log": choice}, [new_body() for _ in range(calls)]
    cpu, started = cpu_of_servers(), time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda body: client.post(url + PATH, content=body, headers=headers).raise_for_status(), bodies))
    return Timing(time.perf_counter() - started, cpu_of_servers() - cpu)


def cpu_of_servers() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def cpu_of_a_call(home: Path, calls: int = 2000) -> float:
    """Returns the CPU seconds that the tap and the writing thread add to a call, whose outputs are ready made."""
    body = {"body": new_body()}
    written = SimpleNamespace(index=0, token_ids=[12345], text=" word", finish_reason=None, stop_reason=None)
    output = SimpleNamespace(prompt_token_ids=list(range(10_000, 10_000 + PROMPT_TOKENS)), outputs=[written])
    sampling = SimpleNamespace(temperature=0.0, detokenize=True, output_kind=SimpleNamespace(name="DELTA"))

    async def receive() -> Any:
        return body

    async def generate(*_: Any) -> Outputs:
        for _token in range(ANSWER_TOKENS):
            yield output

    async def serve(tap: Tap | None) -> None:
        for _ in range(calls):
            await (tap.watch({"method": "POST", "path": PATH, "headers": []}, receive) if tap else receive)()
            async for _ in (tap.around(generate) if tap else generate)({"type": "token"}, sampling):
                pass

    started = time.process_time()
    asyncio.run(serve(None))
    bare = time.process_time() - started
    log = CallLog(Settings(home), lambda outcome, calls: None)
    asyncio.run(serve(Tap(log, 1.0, MODEL_NAME)))
    log.close()
    return (time.process_time() - started - 2 * bare) / calls


if __name__ == "__main__":
    main()
