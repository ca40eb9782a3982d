"""Keeps count of the KV cache's blocks, on the host."""


class BlockPool:
    """A row's blocks are a list of their numbers, which these methods change in place.

    Block 0 is never allotted. The slots that hold no row write there.
    """

    def __init__(self, size: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._free = list(range(size, 0, -1))
        self._users = [0] * (size + 1)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def missing(self, blocks: list[int], tokens: int) -> int:
        """How many more blocks a row needs to hold this many tokens."""
        return max(0, self.blocks_for(tokens) - len(blocks))

    def grow(self, blocks: list[int], tokens: int) -> None:
        blocks += self.share([self._free.pop() for _ in range(self.missing(blocks, tokens))])

    def share(self, blocks: list[int]) -> list[int]:
        """The same blocks for one more row. They must be full, since no row writes to a full block."""
        for block in blocks:
            self._users[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        while blocks:
            block = blocks.pop()
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)
