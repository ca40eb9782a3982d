"""Tunes a process that trains on a CPU."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_for_cpu() -> None:
    # torch and oneDNN each keep a kernel for the last 1,024 shapes. Our token counts rarely repeat, so that
    # would only pin gigabytes of heap. One pass needs about 30. Both read these at the first product.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    # glibc returns each large freed tensor to the kernel, so the next one would fault in page by page.
    _set_allocator(mappings=0, trim_threshold=-1)


def return_freed_memory() -> None:
    """Puts glibc's defaults back."""
    _set_allocator(mappings=65536, trim_threshold=128 * 1024)


def _set_allocator(mappings: int, trim_threshold: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, mappings)
        libc.mallopt(M_TRIM_THRESHOLD, trim_threshold)
        libc.malloc_trim(0)
