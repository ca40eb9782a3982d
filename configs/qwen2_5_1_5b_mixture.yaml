# Qwen2.5 1.5B learns short chat, long math and the use of Python in one run, on 2 GPUs of 40 GB.
#
#   tune run --nproc_per_node 2 torchtune_judges/recipes/online_dpo_distributed --config qwen2_5_1_5b_mixture.yaml
#
# These settings are a starting point: they have not been run with the real model.
# The tool needs bubblewrap: see docs/checkers.md.

output_dir: runs/qwen2_5_1_5b_mixture
pretrained: Qwen/Qwen2.5-1.5B-Instruct

dataset:
  _component_: torchtune_judges.data.mixture
  max_prompt_tokens: 512
  parts:
    chat:
      source: trl-lib/ultrafeedback-prompt
      weight: 2
    math:
      source: openai/gsm8k
      name: main
      prompt_column: question
      template: "{prompt}\nThink step by step, and put the final answer in \\boxed{}."
      column_map: {solution: answer}
      sampling: {max_new_tokens: 1024}
    tools:
      source: bundled:word_problems
      environment:
        tools: [{_component_: torchtune_judges.environments.get_python_tool}]
        max_added_tokens: 256

judge:
  _component_: torchtune_judges.judges.RoutedPairwiseJudge
  judges:
    chat:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards:
        quality:
          fn: {_component_: torchtune_judges.rewards.get_model_reward, model: Skywork/Skywork-Reward-V2-Qwen3-1.7B}
    math:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards: {correct: torchtune_judges.rewards.accuracy_reward}
    tools:
      _component_: torchtune_judges.judges.RewardPairwiseJudge
      rewards: {solved: torchtune_judges.rewards.last_number_reward}
prefer_finished: true

sampling: {num_samples: 4, pairs_per_prompt: 2, max_new_tokens: 384}

optimizer: {_component_: torch.optim.AdamW, lr: 1e-6, weight_decay: 0.0}
batch_size: 16
clip_grad_norm: 1.0
enable_activation_checkpointing: true
max_steps: 200

eval: {every_n_steps: 25, num_prompts: 256}
