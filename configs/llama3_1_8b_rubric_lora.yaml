# Llama 3.1 8B learns a rubric that a hosted model grades, through LoRA adapters, on one GPU of 24 GB.
#
#   tune run torchtune_judges/recipes/online_dpo_distributed --config llama3_1_8b_rubric_lora.yaml
#
# These settings are a starting point: they have not been run with the real model.
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# The grader needs `pip install openai` and OPENAI_API_KEY. `torchtune-judges preview` projects its cost.

output_dir: runs/llama3_1_8b_rubric_lora
pretrained: meta-llama/Llama-3.1-8B-Instruct
lora: {rank: 16, merge: false}

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: trl-lib/ultrafeedback-prompt
  max_prompt_tokens: 512

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    rubric:
      fn:
        _component_: torchtune_judges.rewards.get_rubric_reward
        model: gpt-4.1-mini
        base_url: https://api.openai.com/v1
        price: {input: 0.4, output: 1.6}   # of a million tokens; check your service's
        max_cost: 40
        criteria:
          complete: {text: Does all that the prompt asks for., weight: 3}
          direct: Starts with the answer and does not restate the question.
          plain: Explains any term that a newcomer would not know.
          wrong: {text: States something that is false., weight: -3}
length_control: true
prefer_finished: true

sampling:
  num_samples: 4
  pairs_per_prompt: 2
  max_new_tokens: 512
  steps_ahead: 1   # the grader works while the policy trains

optimizer: {_component_: torch.optim.AdamW, lr: 1e-5, weight_decay: 0.0}
batch_size: 16
clip_grad_norm: 1.0
enable_activation_checkpointing: true
max_steps: 200

eval:
  every_n_steps: 25
  num_prompts: 128
  keep_best: eval/length_controlled_win_rate
