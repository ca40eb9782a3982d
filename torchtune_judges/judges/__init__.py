"""Judges choose between a prompt's completions. They know nothing of sampling or training.

To write one, implement either interface in `protocol.py`, and name your class in the config's `judge` block.
"""

from torchtune_judges.judges.adapter import Judge, as_judge, build_judge, judge_rollouts, judge_stream
from torchtune_judges.judges.base import BaseJudge, LengthPairwiseJudge
from torchtune_judges.judges.batching import judge_all
from torchtune_judges.judges.combined import PriorityPairwiseJudge, RoutedPairwiseJudge, VotePairwiseJudge
from torchtune_judges.judges.human import HumanPairwiseJudge
from torchtune_judges.judges.learned import LearnedPairwiseJudge
from torchtune_judges.judges.llm import LLMPairwiseJudge
from torchtune_judges.judges.pairs import Judgement
from torchtune_judges.judges.protocol import BatchJudge, PairwiseJudge, Verdict
from torchtune_judges.judges.reward import RewardPairwiseJudge

__all__ = [
    "BaseJudge",
    "BatchJudge",
    "HumanPairwiseJudge",
    "Judge",
    "Judgement",
    "LLMPairwiseJudge",
    "LearnedPairwiseJudge",
    "LengthPairwiseJudge",
    "PairwiseJudge",
    "PriorityPairwiseJudge",
    "RewardPairwiseJudge",
    "RoutedPairwiseJudge",
    "Verdict",
    "VotePairwiseJudge",
    "as_judge",
    "build_judge",
    "judge_all",
    "judge_rollouts",
    "judge_stream",
]
