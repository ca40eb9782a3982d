"""Judges choose between a prompt's completions. They know nothing of sampling or training."""

from torchtune_judges.judges.adapter import as_batch_judge, build_judge, judge_rollouts, required_columns
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.combined import PriorityPairwiseJudge, VotePairwiseJudge
from torchtune_judges.judges.finished import PreferFinished
from torchtune_judges.judges.length import LengthPairwiseJudge
from torchtune_judges.judges.llm import LLMPairwiseJudge
from torchtune_judges.judges.overlap import judge_stream
from torchtune_judges.judges.protocol import BatchJudge, Judgement, PairwiseJudge, Verdict
from torchtune_judges.judges.reward import RewardPairwiseJudge
from torchtune_judges.judges.routed import RoutedPairwiseJudge
from torchtune_judges.judges.threads import judge_all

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
