"""Multi-turn episodes between the policy and tools, an environment or a user.

`EnvironmentSpec` is what the config names. `episode.EpisodeRunner` runs one episode for a sampler, which
sees only token ids: `calls` parses what the model wrote, and `turns` writes the reply.
"""

from torchtune_judges.environments.llm_user import LLMUser
from torchtune_judges.environments.python_tool import get_python_tool
from torchtune_judges.environments.spec import EnvironmentSpec
from torchtune_judges.environments.tools import calculate

__all__ = ["EnvironmentSpec", "LLMUser", "calculate", "get_python_tool"]
