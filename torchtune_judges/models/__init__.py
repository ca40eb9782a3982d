"""Loads a model and tokenizer from a Hugging Face folder or torchtune's config blocks, and saves them."""

from torchtune_judges.models.base import LanguageModel, ModelShape
from torchtune_judges.models.native import Architecture, Decoder
from torchtune_judges.models.packing import ScoringBatch
from torchtune_judges.models.source import ModelSource, open_pretrained
from torchtune_judges.models.tokenizer import ChatTokenizer
from torchtune_judges.models.torchtune_blocks import open_model

__all__ = [
    "Architecture",
    "ChatTokenizer",
    "Decoder",
    "LanguageModel",
    "ModelShape",
    "ModelSource",
    "ScoringBatch",
    "open_model",
    "open_pretrained",
]
