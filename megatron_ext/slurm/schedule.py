"""Schedules a recurring job, as an entry in the user's scrontab.

Slurm never requeues such a job, and gives it none of the user's environment. So the entry only runs a script that
submits the real job.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.slurm.config import SlurmConfig, require_directive
from megatron_ext.slurm.environment import slurm_command

_PASSED_ON = ("PATH", "SLURM_CONF", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE")
"""The variables that locate programs and models, which the script exports. Secrets belong in `slurm.setup`."""
_REAL_JOB_ONLY = re.compile(r"begin|deadline|dependency|hold|time-min|mail-.*|error|input|export.*|licenses")
"""Matches the `slurm.options` that apply only to the real job: when it runs, whom it notifies and what it is given.

The scrontab entry gets all the other options.
"""


def submitting_script(config: SlurmConfig, command: Sequence[str]) -> str:
    variables = [f"export {name}={shlex.quote(os.environ[name])}" for name in _PASSED_ON if name in os.environ]
    lines = ["#!/bin/bash", "set -e", *variables, f"cd {shlex.quote(str(Path.cwd()))}", *config.setup]
    return "\n".join([*lines, f"exec {shlex.join(command)}", ""])


def scrontab_entry(config: SlurmConfig, script: Path) -> str:
    require_directive("output_dir", str(script))
    require(
        not set("#%$") & set(str(script)),
        f"scrontab can't name {script}. Choose an output_dir without #, % and $.",
    )
    small = config.without_gpus(cpus=1)
    options = {
        "job-name": f"submit-{config.job_name or 'megatron-eagle'}",
        "time": "10",
        "partition": small.partition,
        "account": small.account,
        "output": os.devnull,
        **{name: value for name, value in small.named_options.items() if not _REAL_JOB_ONLY.fullmatch(name)},
    }
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    for name, value in given.items():  # Unlike sbatch, scrontab takes no quotes.
        require(re.fullmatch(r"[^\s'#]*", str(value)), f"scrontab can't take {value!r} as a {name}. Make it one word.")
    directives = [f"#SCRON --{name}" + ("" if value is True else f"={value}") for name, value in given.items()]
    command = f"/bin/bash {shlex.quote(str(script))} >>{shlex.quote(str(script.with_suffix('.log')))} 2>&1"
    first, last = _fences(script)
    return "\n".join([first, *directives, f"{config.schedule} {command}", last, ""])


def install(entry: str, script: Path) -> None:
    """Installs the entry in the user's scrontab, replacing any earlier entry for this script and keeping the rest."""
    require(shutil.which("scrontab"), "scrontab is not on the PATH. Run this where Slurm is, or add dry_run=true.")
    listed = subprocess.run(["scrontab", "-l"], capture_output=True, text=True, check=False)
    require(
        not listed.returncode or "no crontab" in listed.stdout + listed.stderr,
        f"scrontab failed: {' '.join(listed.stderr.split())}. If the cluster has none, have cron run {script}.",
    )
    first, last = map(re.escape, _fences(script))
    others = re.sub(rf"^{first}$.*?^{last}$\n?", "", "" if listed.returncode else listed.stdout, flags=re.M | re.S)
    with NamedTemporaryFile("w", encoding="utf-8") as table:
        table.write(f"{others.rstrip()}\n{entry}".lstrip("\n"))
        table.flush()
        slurm_command("scrontab", table.name)


def _fences(script: Path) -> tuple[str, str]:
    name = f"megatron-eagle {digest(str(script))}"
    return f"# Begin {name}", f"# End {name}"
