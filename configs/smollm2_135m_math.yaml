# SmolLM2-135M learns to add, from a math grader. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_math.yaml

output_dir: runs/smollm2_135m_math
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:sums
  system_prompt: You do math.
  # Without an example the model never writes a box, and every pair ties.
  examples:
    - {role: user, content: "What is 10 + 10?"}
    - {role: assistant, content: '10 + 10 = 20. \boxed{20}'}

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    correct:
      fn: torchtune_judges.rewards.accuracy_reward

sampling:
  num_samples: 4
  pairs_per_prompt: 4
  max_new_tokens: 24

loss:
  _component_: torchtune_judges.losses.DPOLoss
  beta: 0.1
  nll_weight: 0.5

optimizer:
  _component_: torch.optim.AdamW
  lr: 4e-6

batch_size: 6
max_steps: 20

eval:
  num_prompts: 128
