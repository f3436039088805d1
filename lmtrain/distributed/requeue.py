"""Asking SLURM to run this job again."""

import os
import re
import signal
import subprocess

from lmtrain.console import say


def requeue(signal_number: int) -> None:
    """Does nothing if a person stopped the job. `scancel` sends SIGTERM too."""
    if "SLURM_JOB_ID" not in os.environ or signal_number == signal.SIGINT:
        return
    job = _job_id()
    try:
        if re.search(r"JobState=(CANCELLED|COMPLETING|PENDING)|BatchFlag=0", _scontrol("show", "job", job).stdout):
            return
        answer = _scontrol("requeue", job)
    except OSError as error:  # a container may have no scontrol
        say(f"could not requeue job {job}: {error}")
    else:
        say(f"could not requeue job {job}: {answer.stderr.strip()}" if answer.returncode else f"requeued job {job}")


def _job_id() -> str:
    """One task of an array has the array's own SLURM_JOB_ID, which scontrol takes to mean every task."""
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
