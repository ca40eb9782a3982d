# Granite 4.0 350M learns to answer briefly. Runs on two CPU cores, in about 12 GiB.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config granite4_350m_length.yaml

output_dir: runs/granite4_350m_length
pretrained: ibm-granite/granite-4.0-350m

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:questions
  # Without this request nearly every sample reaches the token cap, and lengths hardly differ.
  template: "{prompt} Answer in one sentence."
  system_prompt: Be helpful.
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.LengthPairwiseJudge
  objective: shorter

sampling:
  num_samples: 2
  max_new_tokens: 48

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-7

batch_size: 4
max_steps: 15

eval:
  num_prompts: 32
