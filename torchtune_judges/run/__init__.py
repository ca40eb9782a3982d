"""What a recipe works with: `Run` online, and `OfflineRun` or `RewardModelRun` on stored rows."""

from torchtune_judges.run.online import Run
from torchtune_judges.run.stored import OfflineRun, RewardModelRun

__all__ = ["OfflineRun", "RewardModelRun", "Run"]
