#!/usr/bin/env bash
# Submit with `sbatch examples/slurm.sh` from a shared folder, with rlvr's venv active.
#SBATCH --job-name=rlvr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

# A requeued job keeps its id, and so its run folder.
run="checkpoints/job-$SLURM_JOB_ID"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=270  # seconds to finish the step and save it
# Where the file system has no locks, a killed job leaves this file behind.
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || rm -f "$run/.lock"
first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m rlvr train experiment=math "run.dir=$run" resume=auto &
step=$!

requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the job's steps, not this script
    wait "$step"
    scontrol requeue "$SLURM_JOB_ID"
}
trap requeue USR1
wait "$step"
