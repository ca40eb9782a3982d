# Qwen2.5 1.5B learns from demonstrations, as a start for online training, on one GPU of 40 GB.
#
#   tune run torchtune_judges/recipes/offline --config qwen2_5_1_5b_warm_start.yaml
#
# These settings are a starting point: they have not been run with the real model.
# Name its final/ as `pretrained` in an online config.

output_dir: runs/qwen2_5_1_5b_warm_start
pretrained: Qwen/Qwen2.5-1.5B-Instruct

dataset:
  _component_: torchtune_judges.data.demonstration_dataset
  source: trl-lib/Capybara
  max_tokens: 2048

optimizer: {_component_: torch.optim.AdamW, lr: 1e-5, weight_decay: 0.0}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 20
batch_size: 32
clip_grad_norm: 1.0
enable_activation_checkpointing: true

eval: {every_n_steps: 100, num_prompts: 256}
