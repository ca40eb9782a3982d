# SmolLM2-135M learns a rubric of three criteria, which a small model grades. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_rubric.yaml

output_dir: runs/smollm2_135m_rubric
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:nuisances
  template: "I had to put up with {prompt} today. Reply in one or two sentences."

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    rubric:
      fn:
        _component_: torchtune_judges.rewards.get_rubric_reward
        # So small a model can grade only narrow criteria. docs/judges.md shows a hosted one.
        model: ibm-granite/granite-4.0-350m
        criteria:
          sorry: The response apologises or says sorry.
          helps: The response offers to help or assist.
          please: {text: The response says "please"., weight: 3}

sampling:
  num_samples: 4
  pairs_per_prompt: 2
  max_new_tokens: 32

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5

batch_size: 8
epochs: 3
max_steps: 30

eval:
  every_n_steps: 15
  num_prompts: 48
