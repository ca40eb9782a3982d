"""The bookkeeping at the end of a decode step, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.kernels.plain import Drafts

ROWS = 128


def append_tokens(drafts: Drafts, tokens: Tensor, logprobs: Tensor, is_stop: Tensor) -> None:
    num_rows, width = drafts.tokens.shape
    _append[(triton.cdiv(num_rows, ROWS),)](*drafts, tokens, logprobs, is_stop, num_rows, width, ROWS)


# Prefill appends to slots from any row on, so the addresses are aligned in every possible way.
ANYWHERE = ["tokens_ptr", "logprobs_ptr", "written_ptr", "done_ptr", "last_token_ptr", "position_ptr"]


@triton.jit(do_not_specialize=["num_rows", "width"], do_not_specialize_on_alignment=ANYWHERE)
def _append(
    tokens_ptr, logprobs_ptr, written_ptr, done_ptr, last_token_ptr, position_ptr,
    new_tokens_ptr, new_logprobs_ptr, is_stop_ptr, num_rows, width, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < num_rows
    goes_on = inside & (tl.load(done_ptr + rows, inside, 1) == 0)
    token, written = tl.load(new_tokens_ptr + rows, inside, 0), tl.load(written_ptr + rows, inside, 0)
    position = tl.load(position_ptr + rows, inside, 0)
    tl.debug_barrier()  # every thread reads the counters before any writes them
    tl.store(tokens_ptr + rows * width + written, token, inside)
    tl.store(logprobs_ptr + rows * width + written, tl.load(new_logprobs_ptr + rows, inside, 0.0), inside)
    tl.store(last_token_ptr + rows, token, inside)
    tl.store(written_ptr + rows, written + 1, goes_on)
    tl.store(position_ptr + rows, position + 1, goes_on)
    tl.store(done_ptr + rows, (tl.load(is_stop_ptr + token) != 0) | (written + 1 == width - 1), goes_on)
