"""Tunes a process that trains on a CPU."""

import ctypes
import os
import platform
import threading
from functools import cache

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

_idle_team: tuple[threading.Thread, threading.Event] | None = None


@cache
def has_bf16_instructions() -> bool:
    """Returns whether this CPU multiplies bf16 faster than fp32. ONEDNN_MAX_CPU_ISA=AVX2 turns this off."""
    features = torch.cpu.get_capabilities()
    has_them = features.get("avx512_bf16") or features.get("amx_bf16")
    return bool(
        has_them and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def tune_for_cpu() -> None:
    # torch and oneDNN each keep a kernel for the last 1,024 shapes. Our token counts rarely repeat, so that
    # would only pin gigabytes of heap. One pass needs about 30. Both read these at the first matmul.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    # glibc returns each large freed tensor to the kernel, so the next one would fault in page by page.
    _set_allocator(mappings=0, trim_threshold=-1)
    _stop_spinning()


def undo_cpu_tuning() -> None:
    """Restores the defaults of glibc and OpenMP."""
    global _idle_team
    _set_allocator(mappings=65536, trim_threshold=128 * 1024)
    if _idle_team is not None:
        (thread, dismissed), _idle_team = _idle_team, None
        dismissed.set()
        thread.join()


def _set_allocator(mappings: int, trim_threshold: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, mappings)
        libc.mallopt(M_TRIM_THRESHOLD, trim_threshold)
        libc.malloc_trim(0)


def _stop_spinning() -> None:
    """Makes OpenMP's threads sleep while they wait. On a busy machine, spinning starves the others.

    OMP_WAIT_POLICY would do that, but is read when torch is imported, which `tune` does before our code runs.
    GNU OpenMP also cuts its 300,000 spins to 100 once it has more threads than CPUs (see GOMP_SPINCOUNT in
    its manual). So this starts one more team, which sleeps for as long as the thread that started it lives.
    """
    global _idle_team
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if _idle_team is not None or is_chosen or torch.get_num_threads() == 1:
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # finds the symbols of the runtime that torch is linked to
    if not hasattr(openmp, "GOMP_parallel"):
        return
    started, dismissed = threading.Event(), threading.Event()

    def hold_team() -> None:
        no_work = openmp.omp_get_thread_num
        openmp.GOMP_parallel(no_work, None, (os.cpu_count() or 1) + 1, 0)
        started.set()
        dismissed.wait()

    _idle_team = threading.Thread(target=hold_team, name="idle OpenMP team", daemon=True), dismissed
    _idle_team[0].start()
    started.wait()
