# Qwen2.5 1.5B learns to pass MBPP's tests, through LoRA adapters, on one GPU of 24 GB.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config qwen2_5_1_5b_code.yaml
#
# These settings are a starting point: they have not been run with the real model.
# It needs bubblewrap: see docs/checkers.md.

output_dir: runs/qwen2_5_1_5b_code
pretrained: Qwen/Qwen2.5-1.5B-Instruct
lora: {rank: 32, alpha: 64}

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: google-research-datasets/mbpp
  name: full
  prompt_column: text
  # The first test shows the function's name. The others stay hidden.
  template: "{prompt}\nAnswer with a block of Python that passes tests such as:\n{test_list.0}"
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    tests: {fn: {_component_: torchtune_judges.rewards.get_code_reward, timeout: 5}}

sampling: {num_samples: 8, pairs_per_prompt: 4, max_new_tokens: 512, skip_tied: true}

optimizer: {_component_: torch.optim.AdamW, lr: 1e-5, weight_decay: 0.0}
batch_size: 16
clip_grad_norm: 1.0
enable_activation_checkpointing: true
epochs: 8

eval:
  dataset: {split: validation}
  every_n_steps: 25
  keep_best: eval/rewards/tests
