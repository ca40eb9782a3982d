"""The config's schema, loading and validation."""

from torchtune_judges.config.loading import parse_config
from torchtune_judges.config.schema import Config, EvalConfig, OnlineConfig, SamplingConfig
from torchtune_judges.config.secrets import public_config
from torchtune_judges.config.settings import setting

__all__ = [
    "Config",
    "EvalConfig",
    "OnlineConfig",
    "SamplingConfig",
    "parse_config",
    "public_config",
    "setting",
]
