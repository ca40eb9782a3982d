# SmolLM2-135M learns from a language model in the same process.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_llm_local.yaml

output_dir: runs/smollm2_135m_llm_local
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:questions
  # Without this request nearly every sample reaches the token cap.
  template: "{prompt} Answer in one sentence."
  system_prompt: Be helpful.
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.LLMPairwiseJudge
  # This model is too small to judge well. Name a larger one, and test it with `torchtune-judges audit`.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rubric: The better one answers the question correctly, in one clear sentence.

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
