import pytest

from megatron_ext.errors import UserError
from megatron_ext.slurm.config import seconds_of
from megatron_ext.slurm.environment import Placement, find_placement, job_deadline

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = {**BATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "node", "MASTER_PORT": "29500"}


@pytest.mark.parametrize("env", [{}, BATCH, {**STEP, "SLURM_STEP_NUM_TASKS": "1"}, {**STEP, "SLURM_PTY_PORT": "1"}])
def test_a_lone_process_waits_for_nobody(env):
    assert find_placement(env) == Placement()


def test_tasks_that_inherited_a_terminals_variable_are_told_that_they_run_alone(log):
    assert find_placement({**STEP, "SLURM_PROCID": "1", "SLURM_PTY_PORT": "1"}) == Placement()
    assert "Unset SLURM_PTY_PORT" in log.text


def test_srun_and_torchrun_under_srun():
    assert find_placement({**STEP, "MASTER_ADDR": "node"}) == Placement(9, 16, 1, "node", 20_119)
    assert find_placement({**STEP, **TORCHRUN}) == Placement(3, 4, 1, "node", 29_500)


def test_ranks_with_nowhere_to_meet_are_told_so():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        find_placement({"RANK": "0", "WORLD_SIZE": "2"})


def test_the_deadline():
    assert job_deadline({}) is None
    assert job_deadline({"SLURM_JOB_END_TIME": "1234"}) == 1234


def test_durations_are_read_as_slurm_reads_them():
    expected = {
        "5": 300,
        "5:07": 307,
        "1:00:07": 3607,
        "1-2": 93_600,
        "1-0:01": 86_460,
        "1-0:0:1": 86_401,
        "UNLIMITED": None,
    }
    assert {text: seconds_of(text) for text in expected} == expected
