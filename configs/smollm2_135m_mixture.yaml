# SmolLM2-135M learns to add and to chat briefly, each from its own judge. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_mixture.yaml

output_dir: runs/smollm2_135m_mixture
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.mixture
  parts:
    math:
      source: bundled:sums
      weight: 3
      system_prompt: You do math.
      examples:
        - {role: user, content: "What is 10 + 10?"}
        - {role: assistant, content: '10 + 10 = 20. \boxed{20}'}
    chat:
      source: bundled:questions
      weight: 1
      system_prompt: Be helpful.
      template: "{prompt} Answer in one sentence."

judge:
  _component_: torchtune_judges.judges.RoutedPairwiseJudge
  column: dataset
  judges:
    math:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards:
        correct:
          fn: torchtune_judges.rewards.accuracy_reward
    chat:
      _component_: torchtune_judges.judges.LengthPairwiseJudge
      objective: shorter

sampling:
  num_samples: 4
  max_new_tokens: 40

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 4e-6

batch_size: 8
max_steps: 16

eval:
  every_n_steps: 8
  num_prompts: 64
  keep_best: eval/math/rewards/correct
