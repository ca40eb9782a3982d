"""The names of `torchtune_judges.run_folder`, where programs first found them."""

from torchtune_judges.json_lines import Line, read_lines, write_lines
from torchtune_judges.run_folder import RunFolder

__all__ = ["Line", "RunFolder", "read_lines", "write_lines"]
