"""What happens around a capture. CUDA's own part is replaced here, and tested by the tests marked `cuda`."""

import threading
import time
from unittest.mock import MagicMock, patch

import pytest
import torch

from tests.support.parity import load
from tests.tiny import CPU, prompt_batch
from torchtune_judges.config import SamplingConfig
from torchtune_judges.errors import RunError
from torchtune_judges.kernels.attention import CacheEntry
from torchtune_judges.models import open_pretrained
from torchtune_judges.sampling.local import graphs
from torchtune_judges.sampling.local.graphs import CudaGraphRunner
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    for name in ("graph_pool_handle", "Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(graphs, "SURVIVES_A_FAILED_CAPTURE", True)


def refuses(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "works"), [(lambda step: step, True), (lambda step: lambda: None, False), (refuses, False)]
)
def test_each_step_counts_once_whether_or_not_its_graph_works(monkeypatch, caplog, capture, works):
    monkeypatch.setattr(CudaGraphRunner, "_capture", staticmethod(capture))
    count = torch.zeros(2, dtype=torch.long)
    steps = CudaGraphRunner([count], MagicMock())
    for key in "aabab":
        steps.run(key, lambda: count.add_(1), 2)
    assert count.tolist() == [5, 5]
    assert (steps.failure is None, caplog.text.count("WARNING: a CUDA graph")) == (works, int(not works))


def test_a_failed_capture_stops_the_run_where_torch_cannot_go_on(monkeypatch):
    monkeypatch.setattr(CudaGraphRunner, "_capture", staticmethod(refuses))
    monkeypatch.setattr(graphs, "SURVIVES_A_FAILED_CAPTURE", False)
    with pytest.raises(RunError, match=r"not permitted.*\nSet sampling.cuda_graphs=false"):
        CudaGraphRunner([], MagicMock()).run("a", lambda: None, 0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_a_graph_is_kept_whichever_empty_slot_wins_the_race_to_the_cache(model_of, monkeypatch, family):
    store, captures = CacheEntry.store, []

    def first_write_wins(entry, kv):
        store(entry, kv)
        blocks, offsets = entry.rows.cells
        entry.cache[blocks.flip(0), :, offsets.flip(0)] = kv.flip(0)

    def capture(step):
        captures.append(step)
        return patch.object(CacheEntry, "store", first_write_wins)(step)

    monkeypatch.setattr(CudaGraphRunner, "_capture", staticmethod(capture))
    source = open_pretrained(str(model_of(family)))
    cfg = SamplingConfig(max_new_tokens=64, stop_tokens=list(range(3, 12)))
    sampler = LocalSampler(source.arch, source.tokenizer, cfg, CPU, torch.float32, scheduling=GPU_SCHEDULING)
    sampler.load_weights(load(source))
    sampler.uses_graphs = True
    sampler.sample(prompt_batch([list(range(20 + n, 29 + n)) for n in range(16)]), (0, 1))
    assert sampler._scheduler.uses_graphs and len(captures) > 1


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

    monkeypatch.setattr(CudaGraphRunner, "_capture", staticmethod(capture))
    run = new_run(judge={"_component_": f"{__name__}.SlowJudge"}).set("sampling.steps_ahead=1")
    recipe = run.set("sampling.max_new_tokens=4").recipe()
    recipe.run.sampler.uses_graphs, recipe.run.sampler.keep_cache = True, False
    recipe.train()
    assert len(overlaps) > 3 and not any(overlaps)
    assert torch.cuda.Stream.call_count == 1  # though each step had a new cache
