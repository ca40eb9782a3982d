# SmolLM2-135M learns to add, and to carry, in a longer run. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_math_long.yaml

output_dir: runs/smollm2_135m_math_long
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

# Hot sampling finds the right answer to a sum that the model is sure of and gets wrong. The two filters
# keep the rest of the text in shape.
sampling:
  num_samples: 5
  pairs_per_prompt: 6
  skip_tied: true
  max_new_tokens: 24
  temperature: 2.0
  top_k: 3
  min_p: 0.05

loss:
  _component_: torchtune_judges.losses.DPOLoss
  beta: 1.0
  nll_weight: 0.5

optimizer:
  _component_: torch.optim.AdamW
  lr: 2e-5
  betas: [0.7, 0.999]
clip_grad_norm: 1.0

lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 8
lr_scheduler_counts: steps

batch_size: 12
epochs: 3
max_steps: 160

eval:
  num_prompts: 128
  sampling: {temperature: 1.0, top_k: null, min_p: 0.0}
