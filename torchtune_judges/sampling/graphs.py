"""Captures a step in a CUDA graph, so that its hundreds of kernels cost one launch."""

from collections.abc import Callable, Hashable

import torch


class GraphedSteps:
    """One graph per key. A step must return nothing and work in place on tensors that outlive the graph."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        if key in self._graphs:
            self._graphs[key].replay()
            return
        # Capturing records kernels without running them, so the warm-up that it needs is the real step.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets NCCL's watchdog and a judge's threads use CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        self._graphs[key] = graph
