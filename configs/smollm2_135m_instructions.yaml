# SmolLM2-135M learns to follow instructions that IFEval can check. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_instructions.yaml
#
# It needs `pip install 'lm-eval[ifeval]'`.

output_dir: runs/smollm2_135m_instructions
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:instructions
  system_prompt: Follow the instructions.

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    followed: {fn: torchtune_judges.rewards.ifeval_reward}
prefer_finished: true

sampling:
  num_samples: 8
  pairs_per_prompt: 4
  max_new_tokens: 48

loss:
  _component_: torchtune_judges.losses.DPOLoss
  nll_weight: 0.5

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5

batch_size: 6
epochs: 3
max_steps: 60

eval:
  every_n_steps: 30
  num_prompts: 72
