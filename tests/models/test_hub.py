"""Downloads from a hub of our own, on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.runs import ENV, assert_same_weights

pytestmark = pytest.mark.slow

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Its `main` moves to a new commit once it has been asked. It yields the paths that were requested."""
    requests, files = [], {path.name: path.read_bytes() for path in model.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            named = re.search(f"{OLD}|{NEW}", self.path)
            commit = named[0] if named else NEW if requests else OLD
            requests.append(self.path)
            if "/resolve/" in self.path:
                body = files[self.path.rpartition("/")[2]]
            elif "/tree/" in self.path:
                tree = [{"type": "file", "path": n, "size": len(b), "oid": etag(b)} for n, b in files.items()]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode()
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
