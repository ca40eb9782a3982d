"""Captures a step in a CUDA graph, so that its hundreds of kernels cost one launch."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from torchtune_judges.concurrency.threads import judges_paused
from torchtune_judges.errors import RunError

log = logging.getLogger(__name__)

Step = Callable[[], None]
# Before this version, a failed capture leaves torch's allocator in capture mode.
SURVIVES_A_FAILED_CAPTURE = torch.__version__ >= "2.13"


class CudaGraphRunner:
    """Captures and replays one graph per key. A step must return nothing and change lasting tensors in place.

    `state` holds the tensors that a step advances, with a row per slot. A graph is used only if it matches
    the eager step on the live rows. Idle rows are not compared: they all race to write one cache entry.
    """

    def __init__(self, state: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        self.state = state
        self.failure: str | None = None
        self._replays: dict[Hashable, Step] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = stream

    def run(self, key: Hashable, step: Step, live_rows: int) -> None:
        if self.failure is not None:
            step()
        elif key in self._replays:
            self._replays[key]()
        else:
            self._run_and_capture(key, step, live_rows)

    def _run_and_capture(self, key: Hashable, step: Step, live_rows: int) -> None:
        before = [tensor.clone() for tensor in self.state]
        # Capturing records kernels without running them, so the warm-up that it needs is the real step.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        after = [tensor.clone() for tensor in self.state]
        try:
            with judges_paused():
                self._replays[key] = self._capture(step)
            self._restore(before)
            self._replays[key]()
            actual, expected = ([tensor[:live_rows] for tensor in state] for state in (self.state, after))
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            self.failure = str(error).splitlines()[0]
            if key not in self._replays and not SURVIVES_A_FAILED_CAPTURE:
                raise RunError(
                    f"A CUDA graph could not be captured: {self.failure}\n"
                    "Set sampling.cuda_graphs=false, or upgrade to torch 2.13, which can go on without."
                ) from error
            log.warning(
                f"WARNING: a CUDA graph failed, so sampling goes on slowly without: {self.failure}\n"
                "If other errors follow, start again with sampling.cuda_graphs=false."
            )
        self._restore(after)

    def _capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets NCCL's watchdog and a judge's threads use CUDA meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capturing:  # a failed capture would not restore the stream
            step()
        return graph.replay

    def _restore(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.state, values, strict=True):
            tensor.copy_(value)
