# Qwen2.5 1.5B becomes a reward model, from labelled pairs, on one GPU of 40 GB.
#
#   tune run torchtune_judges/recipes/reward_model --config qwen2_5_1_5b_train_reward_model.yaml
#
# These settings are a starting point: they have not been run with the real model.
# Name its best/ as the `model` of get_model_reward.

output_dir: runs/qwen2_5_1_5b_train_reward_model
pretrained: Qwen/Qwen2.5-1.5B-Instruct

dataset:
  _component_: torchtune_judges.data.pair_dataset
  source: trl-lib/ultrafeedback_binarized
  max_tokens: 2048

center_rewards_coefficient: 0.01
optimizer: {_component_: torch.optim.AdamW, lr: 1e-5, weight_decay: 0.0}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 20
batch_size: 32
clip_grad_norm: 1.0
enable_activation_checkpointing: true

eval: {every_n_steps: 200, num_prompts: 512, keep_best: eval/accuracy}
