"""What happens around a capture. CUDA's own part is replaced here, and tested by the tests marked `cuda`."""

import threading
import time
from unittest.mock import MagicMock

import pytest
import torch

from torchtune_judges.errors import RunError
from torchtune_judges.sampling import graphs
from torchtune_judges.sampling.graphs import GraphedSteps


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    for name in ("graph_pool_handle", "Stream", "stream", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(graphs, "SURVIVES_A_FAILED_CAPTURE", True)


def refuses(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "works"), [(lambda step: step, True), (lambda step: lambda: None, False), (refuses, False)]
)
def test_each_step_counts_once_whether_or_not_its_graph_works(monkeypatch, caplog, capture, works):
    monkeypatch.setattr(GraphedSteps, "_capture", staticmethod(capture))
    count = torch.zeros(2, dtype=torch.long)
    steps = GraphedSteps([count])
    for key in "aabab":
        steps.run(key, lambda: count.add_(1))
    assert count.tolist() == [5, 5]
    assert (steps.failure is None, caplog.text.count("WARNING: a CUDA graph")) == (works, int(not works))


def test_a_failed_capture_stops_the_run_where_torch_cannot_go_on(monkeypatch):
    monkeypatch.setattr(GraphedSteps, "_capture", staticmethod(refuses))
    monkeypatch.setattr(graphs, "SURVIVES_A_FAILED_CAPTURE", False)
    with pytest.raises(RunError, match=r"not permitted.*\nSet sampling.cuda_graphs=false"):
        GraphedSteps().run("a", lambda: None)


def test_every_cache_captures_on_one_stream():
    for _ in range(3):
        GraphedSteps()
    assert torch.cuda.Stream.call_count == 1


class SlowJudge:
    at_work = threading.Event()

    def judge(self, prompt, candidates):
        self.at_work.set()
        time.sleep(0.05)
        self.at_work.clear()
        return 0


def test_no_judge_is_at_work_during_a_capture(new_run, monkeypatch):
    overlaps = []

    def capture(step):
        overlaps.append(SlowJudge.at_work.wait(0.01))
        return step

    monkeypatch.setattr(GraphedSteps, "_capture", staticmethod(capture))
    run = new_run(judge={"_component_": f"{__name__}.SlowJudge"}).set("sampling.steps_ahead=1")
    recipe = run.set("sampling.max_new_tokens=4").recipe()
    recipe.sampler.uses_graphs, recipe.sampler.keep_cache = True, False
    recipe.train()
    assert len(overlaps) > 3 and not any(overlaps)
