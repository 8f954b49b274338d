"""examples/slurm.sh, under stand-ins for Slurm's commands and for a training process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMANDS = {
    "srun": """
        shift
        for task in 0 1 2 3; do
            SLURM_PROCID=$task SLURM_LOCALID=$((task % 2)) "$@" &
            echo $! >> tasks
        done
        wait""",
    "scontrol": """
        if [ "$1" = show ]; then printf 'first\\nsecond\\n'; else echo "$*" >> log; fi""",
    "scancel": "kill $(cat tasks)",
    "python": """
        trap 'sleep 0.2; echo "saved $RANK" >> log; exit 143' TERM
        echo "$RANK of $WORLD_SIZE, $LOCAL_RANK of $LOCAL_WORLD_SIZE, $MASTER_ADDR: $*" >> started
        for _ in $(seq 600); do sleep 0.1; done""",
    "torchrun": "exit 1",
}
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "nodes", "SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash")
def test_the_warning_signal_reaches_every_process_and_the_job_is_requeued_once_all_have_saved(tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (started := tmp_path / "started").touch()
    environment = {**os.environ, **JOB, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = subprocess.Popen(["bash", Path(__file__).parents[1] / "examples/slurm.sh"], cwd=tmp_path, env=environment)
    while job.poll() is None and started.read_text().count("\n") < 4:
        time.sleep(0.05)
    job.send_signal(signal.SIGUSR1)
    job.wait(120)

    command = "-m rlvr train experiment=math run.dir=checkpoints/job-7 resume=auto"
    expected = [f"{rank} of 4, {rank % 2} of 2, first: {command}" for rank in range(4)]
    assert sorted(started.read_text().splitlines()) == expected
    *saves, last = (tmp_path / "log").read_text().splitlines()
    assert (sorted(saves), last) == ([f"saved {rank}" for rank in range(4)], "requeue 7")
