# SmolLM2-135M learns from a judge that asks its teacher only 48 times. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_learned.yaml
#
# To be the teacher yourself, add 'judge.teacher={_component_: torchtune_judges.judges.HumanPairwiseJudge}'

output_dir: runs/smollm2_135m_learned
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:nuisances
  template: "Describe {prompt} in one short sentence."
  system_prompt: Be helpful.

sentiment:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    positive:
      fn:
        _component_: torchtune_judges.rewards.get_model_reward
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: POSITIVE
        include_prompt: false

judge:
  _component_: torchtune_judges.judges.LearnedPairwiseJudge
  teacher: ${sentiment}
  max_comparisons: 48
  encoder: intfloat/e5-small-v2

# Ranking costs the teacher nothing, so take many samples and train on them all.
sampling:
  num_samples: 8
  pairs_per_prompt: 4
  max_new_tokens: 32
  temperature: 0.8

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5

batch_size: 8
epochs: 2
max_steps: 24

eval:
  num_prompts: 48
  judge: ${sentiment}
