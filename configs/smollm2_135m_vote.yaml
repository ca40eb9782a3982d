# SmolLM2-135M learns from a weighted vote of a reward model and the length judge.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_vote.yaml

output_dir: runs/smollm2_135m_vote
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:questions
  # Without this request nearly every sample reaches the token cap, and lengths hardly differ.
  template: "{prompt} Answer in one sentence."
  system_prompt: Be helpful.
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.VotePairwiseJudge
  judges:
    tone:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      margin: 1.0
      rewards:
        positive:
          fn:
            _component_: torchtune_judges.rewards.get_model_reward
            model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
            label: POSITIVE
            include_prompt: false
    brevity:
      _component_: torchtune_judges.judges.LengthPairwiseJudge
      objective: shorter
  weights:
    tone: 2
    brevity: 1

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
