"""`refresh`, week after week. Each week has the same settings.

drift:  four weeks whose traffic moves from one source of data.train to another. Run it again, and it goes on.
growth: the time and the disk of each of many like weeks.
"""

import argparse
import json
import random
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_ext import api
from megatron_ext.target.files import TargetFiles

_SHARE_OF_THE_FIRST_SOURCE = (1, 1 / 3, 1 / 6, 0)
type Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weeks", description=__doc__)
    parser.add_argument("measure", choices=["drift", "growth"])
    parser.add_argument("overrides", nargs="*", help="target.name, output_dir, and data.train: the target's own chats")
    parser.add_argument("--calls", type=int, default=130, help="in a week's logs")
    parser.add_argument("--unseen", type=int, default=30, help="further requests of each week, for drift")
    parser.add_argument("--answer-tokens", type=int, default=96, help="a request's max_tokens")
    parser.add_argument("--weeks", type=int, default=20, help="for growth")
    arguments = parser.parse_intermixed_args()
    site = Site(arguments.overrides, arguments.answer_tokens)
    if arguments.measure == "drift":
        drift(site, arguments.calls, arguments.unseen)
    else:
        growth(site, arguments.calls, arguments.weeks)


class Site:
    """A folder of logs, and a home."""

    def __init__(self, overrides: list[str], answer_tokens: int) -> None:
        config = api.load_config(overrides)
        self.folder, self.logs, self.home = config.folder, config.folder / "logs", config.folder / "home"
        self.settings = [*overrides, f"eval.max_new_tokens={answer_tokens}"]
        self.rows = [json.loads(line) for line in Path(config.data.train).read_bytes().splitlines()]
        random.Random(0).shuffle(self.rows)
        self._tokenizer, self._answer_tokens = TargetFiles(config.target).tokenizer, answer_tokens

    def log(self, path: Path, rows: Sequence[Row]) -> None:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(self._call(row)) + "\n" for row in rows), encoding="utf-8")

    def refresh(self) -> str:
        places = [f"data.train={self.logs}", f"output_dir={self.home}"]
        return api.refresh(api.load_config([*self.settings, *places]))["outcome"]

    def _call(self, row: Row) -> Row:
        """Returns a greedy request, and its answer as far as `max_tokens` lets it go."""
        *asked, answer = row["messages"]
        choice = {"message": answer, "finish_reason": row.get("finish_reason", "stop")}
        if "token_ids" not in answer and len(ids := self._tokenizer.encode(answer["content"])) > self._answer_tokens:
            cut = answer | {"content": self._tokenizer.decode(ids[: self._answer_tokens])}
            choice = {"message": cut, "finish_reason": "length"}
        return {"request": {"messages": asked, "temperature": 0}, "response": {"choices": [choice]}}


def drift(site: Site, calls: int, unseen: int) -> None:
    rarest = Counter(row["source"] for row in site.rows).most_common()[-1][0]
    first, other = ([row for row in site.rows if (row["source"] == rarest) == wanted] for wanted in (True, False))
    for week, share in enumerate(_SHARE_OF_THE_FIRST_SOURCE, 1):
        for size, folder in ((calls, site.logs), (unseen, site.folder / "unseen")):
            taken = int(share * size)
            rows = [first.pop() for _ in range(taken)] + [other.pop() for _ in range(size - taken)]
            site.log(folder / f"week-{week}.jsonl", rows)
        if not (after := site.folder / f"after-{week}").exists():
            print(f"Week {week}, {share:.0%} {rarest}: {site.refresh()}", flush=True)
            shutil.copytree((site.home / "current").resolve().parent, after)
        if week > 1:
            print(f"  its unseen requests: {_against_the_first(site, week, week)}", flush=True)
    print(f"Week 1's unseen requests, after week {week}: {_against_the_first(site, week, 1)}")


def _against_the_first(site: Site, draft: int, requests: int) -> str:
    folder = site.folder / f"draft-{draft}-on-{requests}"
    if not (folder / "eval.json").exists():
        drafts = [f"eval.{key}={site.folder}/after-{week}/draft" for key, week in (("draft", draft), ("baseline", 1))]
        prompts = f"data.eval={site.folder}/unseen/week-{requests}.jsonl"
        api.evaluate(api.load_config([*site.settings, *drafts, prompts, f"output_dir={folder}"]))
    found = json.loads((folder / "eval.json").read_bytes())
    first = found["baseline"]
    interval = "{:+.3f} to {:+.3f}".format(*first["difference_interval"]) if first["difference_interval"] else "none"
    return f"{found['acceptance_length']:.3f} against week 1's draft's {first['acceptance_length']:.3f} ({interval})"


def growth(site: Site, calls: int, weeks: int) -> None:
    """No log is ever rotated away. The first week pays for the imports, so they hide no growth."""
    costs = []
    for week in range(1, weeks + 1):
        site.log(site.logs / f"week-{week}.jsonl", [site.rows.pop() for _ in range(calls)])
        started = time.perf_counter()
        outcome = site.refresh()
        seconds = time.perf_counter() - started
        size = sum(path.stat().st_size for path in site.home.rglob("*") if path.is_file())
        costs.append((seconds, size))
        print(f"Week {week}: {outcome}, {seconds:.1f} s, {size:,} bytes", flush=True)
    time_ratio, disk_ratio = (last / second for last, second in zip(costs[-1], costs[1], strict=True))
    print(f"Week {weeks} against week 2: time {time_ratio:.2f}x, disk {disk_ratio:.2f}x")


if __name__ == "__main__":
    main()
