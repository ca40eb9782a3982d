"""The names of `torchtune_judges.run_folder`, where programs first found them."""

from torchtune_judges.run_folder import Line, RunFolder, read_lines, write_lines

__all__ = ["Line", "RunFolder", "read_lines", "write_lines"]
