"""Serves a model with the fake vLLM, or with a real one if VLLM_COMMAND is set."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress

from tests.fake_vllm import FakeVllm
from torchtune_judges.config.blocks import ServerConfig
from torchtune_judges.sampling.vllm.server import Server, ServerUnavailable

COMMAND = shlex.split(os.environ.get("VLLM_COMMAND", ""))
PATCHES = ["--weight-transfer-config", '{"backend": "sparse_disk"}']
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


class RealVllm:
    def __init__(self, words):
        self.process = subprocess.Popen([*COMMAND, *words], start_new_session=True)

    def freeze(self):
        os.killpg(self.process.pid, signal.SIGSTOP)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Served:
    def __init__(self, model, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.words, self.url = [str(model), "--port", str(port), *flags], f"http://127.0.0.1:{port}"
        self.client = Server(self.url, ServerConfig(urls=[self.url]))
        self.start()

    def start(self):
        self.server = (RealVllm if COMMAND else FakeVllm)(self.words)

    def wait(self):
        for _ in range(600):
            with suppress(ServerUnavailable):
                return self.client.weight_version()
            time.sleep(0.5)
        raise TimeoutError(self.url)

    def __enter__(self):
        self.wait()
        return self

    def __exit__(self, *error):
        self.server.kill()
