# Local rewards for `torchtune-judges audit --fit --config benchmarks/fit.yaml PAIRS`.
audit:
  labels: [1, 2]
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

judge:
  _component_: torchtune_judges.judges.RewardPairwiseJudge
  rewards:
    brevity:
      _component_: torchtune_judges.rewards.get_soft_overlong_punishment
      max_completion_len: 256
      soft_punish_cache: 256
    repetition:
      _component_: torchtune_judges.rewards.get_repetition_penalty_reward
    relevance:
      _component_: torchtune_judges.rewards.get_model_reward
      model: cross-encoder/ms-marco-MiniLM-L6-v2
    rubric:
      _component_: torchtune_judges.rewards.get_rubric_reward
      model: ibm-granite/granite-4.0-350m
      dtype: bf16
      criteria:
        follows: The response does what the prompt asks.
        correct: The response is correct.
        copies: The response only repeats the prompt.
