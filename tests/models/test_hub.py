"""Downloads from a hub of our own, on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runs import ENV, assert_same_weights
from tests.tiny import load_hf, write_classifier, write_model

pytestmark = pytest.mark.slow

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def repos(model):
    return {"org/model": model}


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    """Its `main` moves to a new commit once it has been asked. It yields the paths that were requested."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            repo = re.search(r"org/\w+", self.path)[0]
            files = {path.name: path.read_bytes() for path in repos[repo].iterdir()}
            named = re.search(f"{OLD}|{NEW}", self.path)
            commit = named[0] if named else NEW if requests else OLD
            requests.append(self.path)
            if "/resolve/" in self.path and self.path.rpartition("/")[2] not in files:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                return self.end_headers()
            if "/resolve/" in self.path:
                body = files[self.path.rpartition("/")[2]]
            elif "/tree/" in self.path:
                tree = [{"type": "file", "path": n, "size": len(b), "oid": etag(b)} for n, b in files.items()]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            self.send_response(200)
            for header in [("X-Repo-Commit", commit), ("ETag", etag(body)), ("Content-Length", len(body))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(ENV, "HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(ENV, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(ENV, "HF_HUB_DISABLE_TELEMETRY", "1")
        yield requests
        server.shutdown()


def etag(body):
    return hashlib.sha1(body).hexdigest()


def test_two_processes_ask_the_hub_no_more_than_one_and_keep_to_one_commit(hub, new_run, tmp_path):
    run = new_run("two", "org/model", batch_size=2).tune(processes=2)
    assert_same_weights(run.weights, new_run("local").train().weights, atol=1e-4)
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [OLD]
    assert sum("/api/" in path for path in hub) <= 3 and sum(OLD not in path for path in hub) == 1

    new_run("pinned", "org/model", pretrained_revision=NEW).tune()
    assert (tmp_path / f"cache/models--org--model/snapshots/{NEW}/model.safetensors").exists()


def test_a_tied_config_with_an_output_layer_of_its_own_trains_untied(hub, repos, new_run, tmp_path):
    repos["org/own"] = folder = write_model(tmp_path / "own")
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].flip(0)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    run = new_run("two", "org/own", batch_size=2, max_steps=1).tune("optimizer.lr=0", processes=2)
    assert_same_weights(load_hf(run.output / "final").state_dict(), load_hf(folder).state_dict())


def test_an_adapter_a_judge_and_a_reward_model_come_from_the_hub_at_their_revisions(
    hub, repos, model, new_run, tmp_path
):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, target_modules=["v_proj"])
    adapted = peft.get_peft_model(load_hf(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    repos |= {"org/adapter": tmp_path / "adapter", "org/judge": model}
    repos["org/reward"] = write_classifier(tmp_path / "reward", "llama")
    reward = {
        "_component_": "torchtune_judges.rewards.get_model_reward",
        "model": "org/reward",
        "revision": OLD,
    }
    judges = {
        "llm": {"_component_": "torchtune_judges.LLMPairwiseJudge", "model": "org/judge", "revision": OLD},
        "reward": {
            "_component_": "torchtune_judges.RewardPairwiseJudge",
            "rewards": {"model": {"fn": reward}},
        },
    }
    judge = {"_component_": "torchtune_judges.judges.VotePairwiseJudge", "judges": judges}
    run = new_run("two", "org/adapter", judge=judge, lora={"rank": 4, "alpha": 8}, batch_size=2, max_steps=1)
    run.tune("optimizer.lr=0", processes=2)
    merged = adapted.merge_and_unload().state_dict()
    assert_same_weights(load_hf(run.output / "final").state_dict(), merged, atol=1e-6)
    assert all(OLD in path for path in hub if re.search("org/(judge|reward)", path))
    assert len(list(tmp_path.glob(f"cache/*/snapshots/{OLD}/model.safetensors"))) == 2
