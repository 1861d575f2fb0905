"""Run by SGLang's own Python. It imports SGLang once, and forks a server for each job on its input.

A job is a line of JSON. The answer is a line that says whether the server is up, and the next line of input stops it.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from pathlib import Path

os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
ANSWERS = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # So that nothing which SGLang prints is taken for an answer.
CPU = runpy.run_path(str(Path(__file__).with_name("sglang_on_cpu.py")))
sglang = CPU["sglang"]


def note_proposals(path):
    """Each chain that the target is given to verify, after its request's name and its first position."""
    runner = sglang("srt.model_executor.model_runner").ModelRunner
    forward = runner.forward

    def noted(self, batch, *arguments, **options):
        if batch.forward_mode.is_target_verify() and not self.is_draft_worker:
            places = batch.positions.view(batch.batch_size, -1)[:, 0].tolist()
            chains = batch.input_ids.view(batch.batch_size, -1).tolist()
            with path.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in zip(batch.rids, places, chains, strict=True))
        return forward(self, batch, *arguments, **options)

    runner.forward = noted


def count_the_window_as_flashinfer_does():
    """Only for the test that shows why proposals with a window differ: the Triton back end lists one key too few."""
    backend = sglang("srt.layers.attention.triton_backend")
    start = backend.TritonMultiStepDraftBackend.__init__

    def started(self, *arguments, **options):
        start(self, *arguments, **options)
        self.sliding_window_size += 1

    backend.TritonMultiStepDraftBackend.__init__ = started


def serve(job):
    os.setsid()
    with Path(job["log"]).open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    note_proposals(Path(job["proposals"]))
    # torch's TCP store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{job['log']}.store-{os.getpid()}"
    if job["mend_window"]:
        os.environ["INTERPRET_WINDOWS"] = "1"  # So that the window's edge is all SGLang's own.
        count_the_window_as_flashinfer_does()
    multiprocessing.set_start_method = lambda *_, **__: None  # Its workers are forks too, and are spared the imports.
    sys.argv = ["launch_server", *job["arguments"], *CPU["FLAGS"]]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def comes_up(server, log, seconds=600):
    deadline = time.monotonic() + seconds
    while server.is_alive() and time.monotonic() < deadline:
        said = log.read_text(errors="replace")
        if "ready to roll" in said or "hit an exception" in said:
            return "ready to roll" in said
        time.sleep(0.05)
    return False


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    for name in ("entrypoints.http_server", "models.registry", "speculative.eagle_worker_v2"):
        sglang(f"srt.{name}")
    gc.freeze()
    while line := sys.stdin.readline():
        job = json.loads(line)
        server = multiprocessing.Process(target=serve, args=[job])
        server.start()
        try:
            print(json.dumps(comes_up(server, Path(job["log"]))), file=ANSWERS)
            sys.stdin.readline()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.join()
