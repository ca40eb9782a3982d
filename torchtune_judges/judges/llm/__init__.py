"""A language model as the judge, on a server or in this process."""

from torchtune_judges.judges.llm.judge import LLMPairwiseJudge

__all__ = ["LLMPairwiseJudge"]
