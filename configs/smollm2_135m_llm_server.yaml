# SmolLM2-135M learns from a language model on an OpenAI-compatible server.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config smollm2_135m_llm_server.yaml

output_dir: runs/smollm2_135m_llm_server
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:questions
  # Without this request nearly every sample reaches the token cap.
  template: "{prompt} Answer in one sentence."
  system_prompt: Be helpful.
  max_prompt_tokens: 512

# Needs the `llm` extra and a running server: see docs/judges.md. For a key, name its variable in api_key_env.
judge:
  _component_: torchtune_judges.judges.LLMPairwiseJudge
  base_url: http://127.0.0.1:8080/v1
  model: judge
  rubric: The better one answers the question correctly, in one clear sentence.
  logprobs: true
  max_concurrency: 4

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
