# Llama 3.1 8B learns from a reward model, on 8 GPUs of 80 GB. docs/scaling.md walks through it.
#
#   tune run --nproc_per_node 8 torchtune_judges/recipes/online_dpo_distributed --config llama3_1_8b_reward_model.yaml
#
# These settings are a starting point: they have not been run with the real model.
# The model is gated: accept its licence on the hub, then run `hf auth login`.

output_dir: runs/llama3_1_8b_reward_model
pretrained: meta-llama/Llama-3.1-8B-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: trl-lib/ultrafeedback-prompt
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    quality:
      fn:
        _component_: torchtune_judges.rewards.get_model_reward
        model: Skywork/Skywork-Reward-V2-Qwen3-1.7B
prefer_finished: true

sampling:
  num_samples: 4
  pairs_per_prompt: 2
  max_new_tokens: 1024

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
resume_from_checkpoint: true

eval:
  every_n_steps: 25
  num_prompts: 256
  keep_best: eval/win_rate
  # A model that the policy is not trained against.
  judge:
    _component_: torchtune_judges.judges.RewardPairwiseJudge
    rewards:
      second_opinion:
        fn:
          _component_: torchtune_judges.rewards.get_model_reward
          model: Skywork/Skywork-Reward-V2-Llama-3.2-3B

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
