# SmolLM2-135M learns to write small functions that pass their tests. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_code.yaml
#
# It needs bubblewrap: see docs/checkers.md.

output_dir: runs/smollm2_135m_code
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:functions
  system_prompt: Answer with code alone.
  examples:
    - {role: user, content: Write a Python function f(x) that returns half of x.}
    - {role: assistant, content: "```python\ndef f(x):\n    return x / 2\n```"}

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    tests: {fn: {_component_: torchtune_judges.rewards.get_code_reward, timeout: 2}}

sampling:
  num_samples: 6
  pairs_per_prompt: 4
  max_new_tokens: 40

loss:
  _component_: torchtune_judges.losses.DPOLoss
  nll_weight: 0.5

optimizer:
  _component_: torch.optim.AdamW
  lr: 4e-6

batch_size: 6
max_steps: 30

eval:
  every_n_steps: 15
  num_prompts: 96
