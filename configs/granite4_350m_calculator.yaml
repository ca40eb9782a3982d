# Granite 4.0 350M learns to solve word problems with a calculator. Runs on two CPU cores, in about 12 GiB.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config granite4_350m_calculator.yaml

output_dir: runs/granite4_350m_calculator
pretrained: ibm-granite/granite-4.0-350m

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:word_problems

environment:
  tools: [torchtune_judges.environments.calculate]
  max_turns: 3
  max_added_tokens: 128

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    correct:
      fn: torchtune_judges.rewards.last_number_reward

sampling:
  num_samples: 4
  max_new_tokens: 96

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 5e-7

batch_size: 6
max_steps: 15

eval:
  num_prompts: 96
