#!/usr/bin/env bash
# Trains on two nodes, and continues after a pre-emption or the time limit:
#
#   sbatch examples/slurm.sh my.yaml [key=value ...]
#
# output_dir must be on a file system that all nodes share.
#SBATCH --job-name=online-dpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

config=${1:?usage: sbatch slurm.sh CONFIG [key=value ...]}
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# After SIGTERM, torchrun kills its processes in 30 s unless told otherwise. A large model needs longer to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

# Slurm 22.05 to 23.02 would give each task one CPU. A pre-empted job may get only 30 s, hence the frequent saves.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    tune run --nnodes "$SLURM_NNODES" --nproc_per_node "$SLURM_GPUS_ON_NODE" \
    --rdzv_id "$SLURM_JOB_ID" --rdzv_backend c10d --rdzv_endpoint "$head_node:29500" \
    torchtune_judges/recipes/online_dpo_distributed --config "$config" \
    hybrid_sharding=true resume_from_checkpoint=true save_every_n_minutes=15 "${@:2}" &
trainer=$!

# Slurm requeues a job that is pre-empted, but not one that reaches its time limit. So at the warning before
# that limit, the run is stopped, which saves it, and the job is queued again.
requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$trainer" || scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap requeue USR1
wait "$trainer"
