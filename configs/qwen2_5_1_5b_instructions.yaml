# Qwen2.5 1.5B learns to follow instructions, through LoRA adapters, on one GPU of 24 GB.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config qwen2_5_1_5b_instructions.yaml
#
# These settings are a starting point: they have not been run with the real model.
# It needs `pip install 'lm-eval[ifeval]'`.

output_dir: runs/qwen2_5_1_5b_instructions
pretrained: Qwen/Qwen2.5-1.5B-Instruct
lora: {rank: 32, alpha: 64}

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:instructions   # replace it with your own rows in IFEval's layout
  max_prompt_tokens: 512

# An answer that says nothing follows most instructions. Of two that follow as many, a reward model picks.
judge:
  _component_: torchtune_judges.judges.PriorityPairwiseJudge
  judges:
    rules:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards: {followed: torchtune_judges.rewards.ifeval_reward}
    quality:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards:
        score:
          fn: {_component_: torchtune_judges.rewards.get_model_reward, model: Skywork/Skywork-Reward-V2-Qwen3-1.7B}
prefer_finished: true

sampling: {num_samples: 4, pairs_per_prompt: 2, max_new_tokens: 512}

optimizer: {_component_: torch.optim.AdamW, lr: 1e-5, weight_decay: 0.0}
batch_size: 16
clip_grad_norm: 1.0
enable_activation_checkpointing: true
epochs: 4

eval: {every_n_steps: 20, num_prompts: 48}
