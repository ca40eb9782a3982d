"""The plain choice of the next token, under the names by which programs know it."""

from torchtune_judges.kernels.choice import choose_tokens, truncate

__all__ = ["choose_tokens", "truncate"]
