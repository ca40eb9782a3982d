# Qwen3 1.7B learns to reason correctly and briefly, on 2 GPUs of 24 GB.
#
#   tune run --nproc_per_node 2 torchtune_judges/recipes/online_dpo_distributed --config qwen3_1_7b_reasoning.yaml
#
# These settings are a starting point: they have not been run with the real model.

output_dir: runs/qwen3_1_7b_reasoning
pretrained: Qwen/Qwen3-1.7B

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: openai/gsm8k
  name: main
  prompt_column: question
  template: "{prompt}\nPut the final answer in \\boxed{}."
  column_map:
    solution: answer
  chat_template_kwargs:
    enable_thinking: true
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    format:
      fn: torchtune_judges.rewards.think_format_reward
      weight: 0.5
    cosine:
      fn:
        _component_: torchtune_judges.rewards.get_cosine_scaled_reward
        max_len: ${sampling.max_new_tokens}
    repetition:
      fn:
        _component_: torchtune_judges.rewards.get_repetition_penalty_reward
        ngram_size: 20
      weight: 0.5
    overlong:
      fn:
        _component_: torchtune_judges.rewards.get_soft_overlong_punishment
        max_completion_len: 2048
        soft_punish_cache: 512
      weight: 0.5
  # Two right answers of about the same length are a tie, not a lesson.
  margin: 0.05

sampling:
  num_samples: 4
  pairs_per_prompt: 4
  max_new_tokens: 2048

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
enable_activation_checkpointing: true
max_steps: 200

save_every_n_steps: 50

eval:
  every_n_steps: 25
  num_prompts: 128

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
