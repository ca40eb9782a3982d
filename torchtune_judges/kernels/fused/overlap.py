"""Programmatic dependent launch: on a Hopper GPU, a kernel starts up while the one before it still runs.

A decode step is hundreds of kernels of a few microseconds each, so their start-up is much of its time.
"""

from functools import cache

import torch
import triton
import triton.language as tl


@cache
def is_hopper() -> bool:
    """Returns whether the kernels run on a Hopper GPU. Asking Triton would need a working C compiler."""
    is_nvidia = torch.cuda.is_available() and torch.version.hip is None
    return is_nvidia and not triton.knobs.runtime.interpret and torch.cuda.get_device_capability() == (9, 0)


def overlap_options() -> dict[str, bool]:
    """Returns the launch keywords for a kernel that begins with `wait_for_inputs(OVERLAPS)`."""
    return {"OVERLAPS": True, "launch_pdl": True} if is_hopper() else {"OVERLAPS": False}


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr):
    """Waits for the kernel before, and lets the next one start up. No load or store may come before this."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
