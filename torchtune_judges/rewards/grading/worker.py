"""A grading process. It answers one JSON line with another, and dies when a call takes too long."""

import ctypes
import json
import logging
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

from torchtune_judges.rewards.grading.grader import grade, show_gold

CALLS: dict[str, Callable[..., Any]] = {"show_gold": show_gold, "grade": grade}
MEMORY_BYTES = 2 * 2**30
PR_SET_PDEATHSIG = 1
# The parser builds its tables as it goes, and sympy imports late, which would slow the first real answers.
WARM_UP = (
    r"y=c_1e^{-3t}\sin(2t)+\frac{\ln(t^2)}{5}+\cos t",
    r"\boxed{y=\cos t+\frac{\ln t^2}{5}+c_1\sin(2t)/e^{3t}}",
)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # With no handler the kernel ends the process, even inside one endless multiplication.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    logging.disable(logging.WARNING)
    replies, sys.stdout = sys.stdout, sys.stderr
    grade(*WARM_UP)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        seconds, name, args = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = json.dumps(CALLS[name](*args))
        except (
            MemoryError,
            RecursionError,
            OverflowError,
            ValueError,
        ):  # a number too large to hold or print
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main()
