"""A stand-in for `vllm serve`, on transformers. The tests that use it pass against vLLM 0.35 too.

As there, a block of a prompt that is in the prefix cache is not computed again after new weights.
"""

import argparse
import copy
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

BLOCK = 128
LOADING = threading.Lock()  # transformers patches its classes while it loads


class Refused(Exception):
    """Its arguments are the status and the message."""


def parse(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--logprobs-mode", default="processed_logprobs")
    parser.add_argument("--max-model-len", type=int, default=512)
    parser.add_argument("--weight-transfer-config", type=json.loads)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--max-lora-rank", type=int, default=16)
    return parser.parse_args(words)


class Engine:
    """A method for each route, with `_` for `/`."""

    def __init__(self, args):
        self.args, self.path, self.version = args, args.model, "default"
        self.model, self.tokenizer = self.load(args.model), AutoTokenizer.from_pretrained(args.model)
        self.adapters, self.prefixes, self.running = {}, {}, threading.Event()
        self.running.set()
        self.patch_dir, self.copy, self.is_updating = None, None, False
        self.copy_version = self.last_patch = 0
        self.lock = threading.Lock()

    def load(self, path):
        with LOADING:
            return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)

    def weight_info(self):
        return {"weight_version": self.version}

    def update_weight_version(self, new_version):
        self.version = new_version

    def server_info(self):
        model = {"quantization": None}
        model |= {"logprobs_mode": self.args.logprobs_mode, "max_model_len": self.args.max_model_len}
        lora = {"max_lora_rank": self.args.max_lora_rank} if self.args.enable_lora else None
        config = {
            "model_config": model,
            "lora_config": lora,
            "weight_transfer_config": self.args.weight_transfer_config,
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}

    def v1_models(self):
        base = {"id": self.args.model, "root": self.args.model, "parent": None}
        return {"data": [base, *({"id": name, "parent": self.args.model} for name in self.adapters)]}

    def tokenize(self, model, prompt, add_special_tokens):
        return {"tokens": self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    def pause(self):
        self.running.clear()

    def resume(self):
        self.running.set()

    def reset_prefix_cache(self):
        self.prefixes.clear()
        return {"success": True}

    def collective_rpc(self, method, kwargs):
        self.path = kwargs["weights_path"]
        self.model.load_state_dict(self.load(self.path).state_dict(), strict=False)

    def init_weight_transfer_engine(self, init_info):
        assert self.args.weight_transfer_config == {"backend": "sparse_disk"}
        assert not self.args.enable_lora, "load plan: requires direct reload"
        self.patch_dir, self.copy = Path(init_info["patch_dir"]), None

    def start_weight_update(self):
        assert not self.is_updating
        self.is_updating = True

    def finish_weight_update(self):
        assert self.is_updating
        self.is_updating = False

    def update_weights(self, update_info):
        assert self.is_updating and update_info["version"] >= self.last_patch, "versions only move forward"
        if self.copy is None:
            files = Path(self.path).glob("*.safetensors")
            self.copy = {name: one.clone() for file in files for name, one in load_file(file).items()}
            self.copy_version = 0
        for number in range(self.copy_version + 1, update_info["version"] + 1):
            with safe_open(self.patch_dir / f"patch-{number:012d}.safetensors", "pt") as file:
                assert file.metadata()["format"] == "sparse_disk/1"
                start = 0
                for entry in json.loads(file.metadata()["patches"]):
                    own = slice(start, start := start + entry["count"])
                    indices, values = (file.get_tensor(f"0.{key}")[own] for key in ("indices", "values"))
                    assert (
                        list(self.copy[entry["name"]].shape) == entry["shape"] and (indices.diff() > 0).all()
                    )
                    self.copy[entry["name"]].view(-1)[indices] = values  # it raises on another dtype
        self.copy_version = self.last_patch = update_info["version"]
        self.model.load_state_dict(self.copy, strict=False)

    def v1_load_lora_adapter(self, lora_name, lora_path):
        import peft

        if lora_name in self.adapters:
            raise Refused(400, "it has already been loaded")
        self.adapters[lora_name] = peft.PeftModel.from_pretrained(
            copy.deepcopy(self.model), lora_path
        ).merge_and_unload()

    def v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def v1_completions(self, prompt, n, seed, model=None, **settings):
        if model is not None and model not in self.adapters:
            raise Refused(404, f"The model `{model}` does not exist.")
        if len(prompt) + settings["max_tokens"] > self.args.max_model_len:
            raise Refused(400, "past the model's context")
        if len(settings["stop"]) > 4 or settings["temperature"] > 2:
            raise Refused(400, "too many stop strings, or too high a temperature")
        if settings.get("presence_penalty") != 0 or settings.get("frequency_penalty") != 0:
            raise Refused(400, "vLLM would take these from the model's generation_config.json")
        self.running.wait()
        with self.lock:
            return {
                "choices": [
                    {"index": i} | self.complete(model, prompt, seed + i, **settings) for i in range(n)
                ]
            }

    @torch.no_grad()
    def complete(self, name, prompt, seed, max_tokens, temperature, stop_token_ids, stop, **_):
        model, key = self.adapters.get(name, self.model), (name, *prompt[:BLOCK])
        cache, new = DynamicCache(config=model.config), prompt
        if len(prompt) > BLOCK:
            if key not in self.prefixes:
                self.prefixes[key] = model(torch.tensor([prompt[:BLOCK]]), use_cache=True).past_key_values
            cache, new = copy.deepcopy(self.prefixes[key]), prompt[BLOCK:]
        generator, ids, logprobs, versions = torch.Generator().manual_seed(seed), [], [], {}
        is_stopped = False
        while len(ids) < max_tokens and not is_stopped:
            scores = (
                model(torch.tensor([new]), past_key_values=cache)
                .logits[0, -1]
                .div(temperature or 1)
                .log_softmax(0)
            )
            new = [
                int(
                    torch.multinomial(scores.exp(), 1, generator=generator)
                    if temperature
                    else scores.argmax()
                )
            ]
            ids, logprobs, versions = (
                ids + new,
                [*logprobs, float(scores[new[0]])],
                versions | {self.version: None},
            )
            is_stopped = new[0] in stop_token_ids or any(text in self.tokenizer.decode(ids) for text in stop)
        return {
            "token_ids": ids,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": "stop" if is_stopped else "length",
            "weight_versions": [{"version": version} for version in versions],
        }


class FakeVllm:
    """It serves from threads of this process, on the loopback address."""

    def __init__(self, words):
        args = parse(words)
        self.engine, self.is_dead, self.thawed = Engine(args), False, threading.Event()
        self.thawed.set()
        self.http = ThreadingHTTPServer(("127.0.0.1", args.port), type("Bound", (Handler,), {"fake": self}))
        self.http.socket.listen(256)
        threading.Thread(target=self.http.serve_forever, args=[0.02], daemon=True).start()

    def freeze(self):
        self.thawed.clear()

    def fail_updates(self):
        self.engine.collective_rpc = lambda **_: time.sleep(0.3) or 1 / 0

    def kill(self):
        self.is_dead = True
        self.thawed.set()
        self.http.shutdown()
        self.http.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.fake.thawed.wait()
        route = getattr(self.fake.engine, urlsplit(self.path).path[1:].replace("/", "_"), None)
        try:
            status, answer = (200, route(**body)) if route else (404, "Not Found")
        except Refused as refusal:
            status, answer = refusal.args
        except Exception as error:
            status, answer = 500, repr(error)
        if not self.fake.is_dead:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass
