# SmolLM2-135M learns to answer briefly, and shows what that costs. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_length.yaml

output_dir: runs/smollm2_135m_length
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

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
  top_k: null
  top_p: 1.0
  min_p: 0.0

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 8e-6

batch_size: 4
max_steps: 15

eval:
  num_prompts: 32
  # Greedy, since at temperature 1 a model this small often strays, trained or not.
  sampling: {temperature: 0}
  # What brevity costs: the share of a good answer's key points that are still there. Never trained on.
  suites:
    facts:
      dataset:
        source: bundled:facts
        template: "{prompt} Answer in one sentence."
        system_prompt: Be helpful.
      judge:
        _component_: torchtune_judges.judges.RewardPairwiseJudge
        rewards:
          key_points: {fn: torchtune_judges.rewards.keyword_reward}
