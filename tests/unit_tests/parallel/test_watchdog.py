import subprocess
import sys

SCRIPT = """
import time
from megatron_ext.parallel.watchdog import Watchdog

def work(dog):
    for _ in range(30):
        time.sleep(0.1)
        dog.heartbeat()
    yield "alive"
    time.sleep(600)

dog = Watchdog(2)
for item in dog.over(work(dog)):
    time.sleep(3)
    print(item, flush=True)
"""


def test_only_a_watched_block_with_no_heartbeat_ends_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "alive\n")
    assert "line 10 in work" in done.stderr
