# Qwen2.5 1.5B learns GSM8K from a math grader, on 2 GPUs of 40 GB.
#
#   tune run --nproc_per_node 2 torchtune_judges/recipes/online_dpo_distributed --config qwen2_5_1_5b_gsm8k.yaml
#
# These settings are a starting point: they have not been run with the real model.

output_dir: runs/qwen2_5_1_5b_gsm8k
pretrained: Qwen/Qwen2.5-1.5B-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: openai/gsm8k
  name: main
  prompt_column: question
  template: "{prompt}\nThink step by step, and put the final answer in \\boxed{}."
  column_map:
    solution: answer
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    correct:
      fn: torchtune_judges.rewards.accuracy_reward
prefer_finished: true

sampling:
  num_samples: 4
  pairs_per_prompt: 4
  max_new_tokens: 512

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-6
  weight_decay: 0.0

lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10
lr_scheduler_counts: steps

batch_size: 8
gradient_accumulation_steps: 2
clip_grad_norm: 1.0
max_steps: 200

save_every_n_steps: 50

eval:
  every_n_steps: 25
  num_prompts: 128

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
