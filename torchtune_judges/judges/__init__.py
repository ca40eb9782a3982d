"""Judges choose between a prompt's completions. They know nothing of sampling or training."""

from torchtune_judges.judges.adapter import as_batch_judge, build_judge, judge_rollouts, required_columns
from torchtune_judges.judges.base import BaseJudge, LengthPairwiseJudge
from torchtune_judges.judges.batching import judge_all
from torchtune_judges.judges.combined import PriorityPairwiseJudge, RoutedPairwiseJudge, VotePairwiseJudge
from torchtune_judges.judges.finished import PreferFinished
from torchtune_judges.judges.llm import LLMPairwiseJudge
from torchtune_judges.judges.overlap import judge_stream
from torchtune_judges.judges.protocol import BatchJudge, Judgement, PairwiseJudge, Verdict
from torchtune_judges.judges.reward import RewardPairwiseJudge

__all__ = [
    "BaseJudge",
    "BatchJudge",
    "Judgement",
    "LLMPairwiseJudge",
    "LengthPairwiseJudge",
    "PairwiseJudge",
    "PreferFinished",
    "PriorityPairwiseJudge",
    "RewardPairwiseJudge",
    "RoutedPairwiseJudge",
    "Verdict",
    "VotePairwiseJudge",
    "as_batch_judge",
    "build_judge",
    "judge_all",
    "judge_rollouts",
    "judge_stream",
    "required_columns",
]
