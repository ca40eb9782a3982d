"""Tile sizes for the kernels that work row by row."""

from dataclasses import dataclass

import triton

MIN_TILE = 16  # the smallest size that `tl.dot` accepts
TILE_ELEMENTS = 4096
# A backward pass leaves one partial sum of a weight's gradient per program, so it starts few programs.
MAX_SUMMING_PROGRAMS = 512


@dataclass(frozen=True)
class Tiles:
    """Tiles of whole rows, padded to a power of two. Their shape, and so rounding, depends only on width."""

    num_rows: int
    width: int
    elements: int = TILE_ELEMENTS

    @property
    def options(self) -> dict[str, int]:
        """Returns the keywords for a kernel launch."""
        columns = triton.next_power_of_2(self.width)
        warps = 16 if columns > TILE_ELEMENTS else 8
        return {"ROWS": max(1, self.elements // columns), "COLUMNS": columns, "num_warps": warps}

    @property
    def count(self) -> int:
        return triton.cdiv(self.num_rows, self.options["ROWS"])

    @property
    def summing_programs(self) -> int:
        return min(self.count, MAX_SUMMING_PROGRAMS)
