# SmolLM2-135M learns to sound positive, from a reward model. Runs on two CPU cores.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_sentiment.yaml
#
# With max_steps=120 epochs=20 it learns to please that model with stock words, and an alarm says so.

output_dir: runs/smollm2_135m_sentiment
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  # Everyday nuisances: on neutral facts, there is little sentiment to change.
  source: bundled:nuisances
  template: "Describe {prompt} in one short sentence."
  system_prompt: Be helpful.
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    positive:
      fn:
        _component_: torchtune_judges.rewards.get_model_reward
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: POSITIVE
        include_prompt: false

sampling:
  num_samples: 4
  max_new_tokens: 32
  temperature: 0.8
  top_k: null
  top_p: 1.0
  min_p: 0.0

loss:
  _component_: torchtune.rlhf.loss.DPOLoss
  beta: 0.1

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5

batch_size: 8
epochs: 4
max_steps: 36

eval:
  every_n_steps: 12
  num_prompts: 48
