"""From prompt files to batches of token ids."""

from torchtune_judges.data.dataset import PromptDataset, prompt_dataset
from torchtune_judges.data.loader import Position, PromptBatch, PromptLoader, split_prompts

__all__ = ["Position", "PromptBatch", "PromptDataset", "PromptLoader", "prompt_dataset", "split_prompts"]
