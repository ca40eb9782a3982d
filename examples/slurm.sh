#!/usr/bin/env bash
# Trains on two nodes, and continues after a pre-emption:  sbatch examples/slurm.sh my.yaml [key=value ...]
# output_dir must be on a file system that all nodes share.
#SBATCH --job-name=online-dpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

config=${1:?usage: sbatch slurm.sh CONFIG [key=value ...]}
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# After SIGTERM, torchrun kills its processes in 30 s unless told otherwise. A large model needs longer to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

srun tune run --nnodes "$SLURM_NNODES" --nproc_per_node "$SLURM_GPUS_ON_NODE" \
    --rdzv_id "$SLURM_JOB_ID" --rdzv_backend c10d --rdzv_endpoint "$head_node:29500" \
    torchtune_judges/recipes/online_dpo_distributed --config "$config" \
    hybrid_sharding=true resume_from_checkpoint=true save_every_n_steps=50 "${@:2}"
