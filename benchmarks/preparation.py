"""The time and memory of tokenising: many conversations, and one of many turns."""

import itertools
import json
import resource
import time
from pathlib import Path

from benchmarks.gauges import resident_bytes
from benchmarks.overheads import in_a_fresh_process
from megatron_ext import api
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.reading.folders import files_of
from megatron_ext.target.files import TargetFiles


def measure(overrides: list[str], scratch: Path, tiny: bool) -> None:
    """Times tokenising many copies of the training file, and then its exchanges joined end to end.

    The file must be JSON Lines of `messages`.
    """
    lines = files_of(api.load_config(overrides).data.train_sources()[0])[0].read_bytes().splitlines(keepends=True)
    path = scratch / "data.jsonl"
    overrides = [*overrides, f"data.train={path}"]
    for count in (20,) if tiny else (20_000, 200_000):
        with path.open("wb") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), count))
        print(f"{count:,} conversations: {in_a_fresh_process(_prepare, overrides, scratch)}")
    exchanges = [json.loads(line)["messages"][-2:] for line in lines]
    uncut = ["data.max_length=100000000", "data.max_record_chars=100000000"]
    for turns in (20,) if tiny else (1000, 4000):
        messages = list(itertools.chain(*itertools.islice(itertools.cycle(exchanges), turns)))
        path.write_text(json.dumps({"messages": messages}))
        print(f"One conversation of {turns:,} turns: {in_a_fresh_process(_prepare, [*overrides, *uncut], scratch)}")


def _prepare(overrides: list[str], scratch: Path) -> str:
    config = api.load_config(overrides)
    files = TargetFiles(config.target)
    chat, started = ChatFormat(files.tokenizer, config.data, stop_ids=files.stop_ids()), time.perf_counter()
    manifest = Manifest.read(prepare_corpus(config.data.train_sources(), chat, config.data, scratch, lambda: None))
    taken, worker = time.perf_counter() - started, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return (
        f"{taken:.1f} s for {manifest.tokens:,} tokens in {manifest.conversations:,} rows; "
        f"at the peak {resident_bytes('VmHWM') / 1e6:.0f} MB, and {worker / 1e6:.0f} MB in a worker"
    )
