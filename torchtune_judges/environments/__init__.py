"""EpisodeSetup of several turns, between the policy and tools, an environment or a user.

`EnvironmentSpec` is what the config names. `episodes.EpisodeSetup` starts episodes for a sampler, which only
ever sees token ids: `calls` reads what the model wrote, and `turns` writes the answer.
"""

from torchtune_judges.environments.llm_user import LLMUser
from torchtune_judges.environments.spec import EnvironmentSpec
from torchtune_judges.environments.tools import calculate

__all__ = ["EnvironmentSpec", "LLMUser", "calculate"]
