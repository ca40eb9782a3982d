"""Programmatic dependent launch: on a Hopper GPU, a kernel starts up while the one before it still runs.

A decode step is hundreds of kernels of a few microseconds each, so their start-up is much of its time.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.target_info import current_target


def is_hopper() -> bool:
    target = current_target()
    return target is not None and (target.backend, target.arch) == ("cuda", 90)


@cache
def overlap_options() -> dict[str, bool]:
    """Returns the launch keywords for a kernel that begins with `wait_for_inputs(OVERLAPS)`."""
    return {"OVERLAPS": True, "launch_pdl": True} if is_hopper() else {"OVERLAPS": False}


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr):
    """Waits for the kernel before, and lets the next one start up. No load or store may come before this."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
