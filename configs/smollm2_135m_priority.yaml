# SmolLM2-135M learns to add: right first, then shorter.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_priority.yaml

output_dir: runs/smollm2_135m_priority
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
  _component_: torchtune_judges.judges.PriorityPairwiseJudge
  judges:
    right:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards:
        correct:
          fn: torchtune_judges.rewards.accuracy_reward
    shorter:
      _component_: torchtune_judges.judges.LengthPairwiseJudge
      objective: shorter

sampling:
  num_samples: 4
  max_new_tokens: 24

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 4e-6

batch_size: 6
max_steps: 20

eval:
  num_prompts: 128
