# Qwen2.5 32B learns to answer briefly: 16 GPUs of 80 GB train it, and vLLM servers on 8 more sample.
#
#   sbatch --nodes=3 examples/slurm_servers.sh qwen2_5_32b_length.yaml Qwen/Qwen2.5-32B-Instruct 2
#
# These settings are a starting point: they have not been run with the real model. docs/scaling.md explains the set-up.

output_dir: runs/qwen2_5_32b_length
pretrained: Qwen/Qwen2.5-32B-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: trl-lib/ultrafeedback-prompt
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.LengthPairwiseJudge
  objective: shorter

sampling:
  max_new_tokens: 512
  steps_ahead: 1
  # At this size, writing and loading the weights can take longer than a step.
  sync_every_n_steps: 4
  server:
    urls: [http://127.0.0.1:8000]
    weights_dir: ${output_dir}/server

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 5e-7
  weight_decay: 0.0

lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10

batch_size: 4
gradient_accumulation_steps: 2
clip_grad_norm: 1.0
enable_activation_checkpointing: true
max_steps: 200

save_every_n_steps: 50

eval:
  every_n_steps: 25
  num_prompts: 128

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
