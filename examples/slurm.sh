#!/usr/bin/env bash
# Submit with `sbatch examples/slurm.sh` from a shared folder, with rlvr's venv active.
#SBATCH --job-name=rlvr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

# A requeued job keeps its id, and so its run folder.
run="checkpoints/job-$SLURM_JOB_ID"
# Where the file system has no locks, a killed job leaves this file behind.
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || rm -f "$run/.lock"

# Slurm starts one process for each GPU itself. torchrun would kill them 30 seconds after a signal, which may be too
# soon to finish the step and save it, and in torch 2.11 that time cannot be changed.
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE="$SLURM_NTASKS" LOCAL_WORLD_SIZE="$SLURM_NTASKS_PER_NODE"
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' - \
    python -m rlvr train experiment=math "run.dir=$run" resume=auto &
step=$!

requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the job's steps, not this script
    wait "$step"
    scontrol requeue "$SLURM_JOB_ID"
}
trap requeue USR1
wait "$step"
