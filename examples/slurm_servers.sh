#!/usr/bin/env bash
# Starts vLLM servers on the last node, and trains on the others:
#
#   sbatch --nodes=3 examples/slurm_servers.sh CONFIG MODEL GPUS_PER_SERVER [key=value ...]
#
# MODEL is the config's `pretrained`, and the config is for a full finetune. All nodes must share output_dir.
# vLLM has an environment of its own: set VLLM to its `vllm` program.
# Whoever reaches a server can change its weights, so the nodes must be on a private network.
#SBATCH --job-name=online-dpo
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail

usage="usage: sbatch --nodes=N slurm_servers.sh CONFIG MODEL GPUS_PER_SERVER [key=value ...]"
config=${1:?$usage} model=${2:?$usage} gpus_per_server=${3:?$usage}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
server_node=${nodes[-1]} num_trainers=$((${#nodes[@]} - 1))
# As the trainers see it. On the node itself, its name may stand for a loopback address.
server_address=$(getent ahostsv4 "$server_node" | awk 'NR == 1 {print $1}')

urls=()
for ((first = 0; first < SLURM_GPUS_ON_NODE; first += gpus_per_server)); do
    port=$((8000 + first))
    urls+=("http://$server_address:$port")
    srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$server_node" \
        env VLLM_SERVER_DEV_MODE=1 CUDA_VISIBLE_DEVICES="$(seq -s, $first $((first + gpus_per_server - 1)))" \
        "${VLLM:-vllm}" serve "$model" --host "$server_address" --port $port --tensor-parallel-size "$gpus_per_server" \
        --max-model-len "${MAX_MODEL_LEN:-4096}" --logprobs-mode processed_logprobs --generation-config vllm \
        --weight-transfer-config '{"backend": "sparse_disk"}' &
done
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

# A large model takes minutes to load. The run takes in each further server as soon as it answers.
curl --silent --fail --noproxy '*' --retry 360 --retry-delay 5 --retry-all-errors "${urls[0]}/health"

# After SIGTERM, torchrun kills its processes in 30 s unless told otherwise. A large model needs longer to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=580

# Slurm 22.05 to 23.02 would give each task one CPU. A pre-empted job may get only 30 s, hence the frequent saves.
srun --nodes=$num_trainers --ntasks=$num_trainers --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$server_node" \
    tune run --nnodes $num_trainers --nproc_per_node "$SLURM_GPUS_ON_NODE" \
    --rdzv_id "$SLURM_JOB_ID" --rdzv_backend c10d --rdzv_endpoint "${nodes[0]}:29500" \
    torchtune_judges/recipes/online_dpo_distributed --config "$config" \
    "sampling.server.urls=[$(IFS=,; echo "${urls[*]}")]" resume_from_checkpoint=true \
    save_every_n_minutes=15 "${@:4}" &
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
