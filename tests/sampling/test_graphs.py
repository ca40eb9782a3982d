"""What happens around a capture. CUDA's own part is replaced here, and tested by the tests marked `cuda`."""

from unittest.mock import MagicMock

import pytest
import torch

from torchtune_judges.sampling.graphs import GraphedSteps


def refuses(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "works"), [(lambda step: step, True), (lambda step: lambda: None, False), (refuses, False)]
)
def test_each_step_counts_once_whether_or_not_its_graph_works(monkeypatch, caplog, capture, works):
    for name in ("graph_pool_handle", "Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(GraphedSteps, "_capture", staticmethod(capture))
    count = torch.zeros(2, dtype=torch.long)
    graphs = GraphedSteps([count])
    for key in "aabab":
        graphs.run(key, lambda: count.add_(1))
    assert count.tolist() == [5, 5]
    assert (graphs.failure is None, caplog.text.count("WARNING: a CUDA graph")) == (works, int(not works))
