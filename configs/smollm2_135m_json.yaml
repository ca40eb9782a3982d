# SmolLM2-135M learns to answer in JSON that fits a schema. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_json.yaml

output_dir: runs/smollm2_135m_json
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:records
  system_prompt: Answer in JSON.
  examples:
    - {role: user, content: "The cars of Max: 2. The town of Max: Rome. Keys: name, cars, town."}
    - {role: assistant, content: '{"name": "Max", "cars": 2, "town": "Rome"}'}

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    valid: {fn: torchtune_judges.rewards.json_schema_reward}

sampling:
  num_samples: 4
  pairs_per_prompt: 4
  max_new_tokens: 32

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
