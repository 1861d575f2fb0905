from pathlib import Path

import pytest

from megatron_ext.errors import UserError
from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.slurm.schedule import scrontab_entry


def directives(**options):
    entry = scrontab_entry(SlurmConfig(schedule="@weekly", options=options), Path("/home/scheduled.sh"))
    return [line.removeprefix("#SCRON ") for line in entry.splitlines() if line.startswith("#SCRON")][3:]


def test_the_entry_has_the_options_that_a_site_may_demand_and_not_those_of_the_real_job():
    demanded = {"qos": "low", "wckey": "drafts", "nice": 0, "get_user_env": True, "contiguous": False}
    of_the_real_job = {"gres": "gpu:8", "exclusive": True, "time_min": "1:00:00", "mail_type": "END", "begin": "22:00"}
    assert directives(**demanded, **of_the_real_job) == ["--qos=low", "--wckey=drafts", "--nice=0", "--get-user-env"]


def test_an_option_that_would_need_quotes_is_refused_by_name():
    with pytest.raises(UserError, match="can't take 'weekly refresh' as a comment"):
        directives(comment="weekly refresh")
