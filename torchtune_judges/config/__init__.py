"""The config's schema, loading and validation."""

from torchtune_judges.config.blocks import EvalConfig, SamplingConfig
from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_config
from torchtune_judges.config.schema import Config, OfflineConfig, OnlineConfig, RewardModelConfig
from torchtune_judges.config.secrets import public_config
from torchtune_judges.config.settings import setting

__all__ = [
    "Block",
    "Config",
    "EvalConfig",
    "OfflineConfig",
    "OnlineConfig",
    "RewardModelConfig",
    "SamplingConfig",
    "parse_config",
    "public_config",
    "setting",
]
