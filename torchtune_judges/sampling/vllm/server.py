"""One server: its HTTP API, the weight version that it reports, and the flags that it needs."""

import json
import shlex
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib import error, request
from urllib.parse import urlsplit

from torchtune_judges.config.blocks import ServerConfig, server_root
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelSource
from torchtune_judges.models.peft import TEXT_HALF
from torchtune_judges.redaction import redact

STATUS_TIMEOUT_SECONDS = 10.0  # the timeout of a request that computes nothing
VERSION_PREFIX = "torchtune-judges-"  # starts the name of each of our weight versions
UPDATING, FAILED = f"{VERSION_PREFIX}updating", f"{VERSION_PREFIX}failed"

LOGPROBS_MODE = "processed_logprobs"  # at the sampling temperature, as training scores them
PATCH_BACKEND = "sparse_disk"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that --max-lora-rank takes
PROBE = "Grüße, 世界! It's 3.14 o'clock.\n    def f(x): return x"


class ServerUnavailable(Exception):
    """A request to a server failed. `status` is the HTTP status, or None if the server did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class WeightVersion:
    """What we store as vLLM's weight version. A restart resets it, and another run can read it."""

    name: str
    is_as_started: bool  # whether the model, adapters aside, is the one that the server was started with
    last_patch: int  # vLLM rejects a patch with a lower number until it is restarted

    @classmethod
    def parse(cls, text: str) -> "WeightVersion":
        if not text.startswith(VERSION_PREFIX):
            return cls(text, text == "default", 0)
        name, state, last_patch = text.split()
        return cls(name, state == "as-started", int(last_patch))

    def __str__(self) -> str:
        return f"{self.name} {'as-started' if self.is_as_started else 'changed'} {self.last_patch}"


class Server:
    def __init__(self, url: str, cfg: ServerConfig) -> None:
        self.url = server_root(url)
        self.timeout = cfg.timeout_seconds
        self._api_key = cfg.api_key
        # The servers are on the job's own network, where a proxy for the internet would only be in the way.
        self._opener = request.build_opener(request.ProxyHandler({}))

    def weight_version(self) -> WeightVersion:
        return WeightVersion.parse(
            self.get("/weight_info", min(self.timeout, STATUS_TIMEOUT_SECONDS))["weight_version"]
        )

    def set_weight_version(self, version: WeightVersion) -> None:
        self.post("/update_weight_version", new_version=str(version))

    def get(self, route: str, timeout: float | None = None) -> Any:
        return self._call(route, None, timeout or self.timeout)

    def post(self, route: str, **body: Any) -> Any:
        return self._call(route, json.dumps(body).encode(), self.timeout)

    def _call(self, route: str, body: bytes | None, timeout: float) -> Any:
        question = request.Request(self.url + route, body, {"Content-Type": "application/json"})
        if self._api_key:  # urllib would forward an ordinary header to the target of a redirect
            question.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(question, timeout=timeout) as reply:
                return json.load(reply) if reply.headers.get_content_type() == "application/json" else None
        except error.HTTPError as failure:
            with failure:
                text = redact(failure.read(2**16).decode(errors="replace"))[:500]
            raise ServerUnavailable(
                f"{self.url}{route} answered {failure.code}: {text}", failure.code
            ) from None
        except (OSError, HTTPException, ValueError) as failure:
            raise ServerUnavailable(f"{self.url}{route} did not answer: {failure}") from None


@dataclass(frozen=True)
class ServerInfo:
    started_with: str  # the model's path or hub id
    has_patch_backend: bool
    context: int


@dataclass(frozen=True)
class ServerRequirements:
    source: ModelSource
    length: int  # of the longest prompt with its completion
    lora_rank: int | None
    added_tokens: int = 0  # that an episode may use, if the server has room for them

    def __post_init__(self) -> None:
        is_multimodal = self.source.config.get_text_config() is not self.source.config
        if (
            self.lora_rank
            and is_multimodal
            and not any(TEXT_HALF in path for path in self.source.arch.projections)
        ):
            raise InputError(
                f"lora: cannot go with sampling.server for {self.source.config.model_type}, whose adapter is "
                "named after its text half, where vLLM would not find it."
            )

    def check(self, server: Server) -> ServerInfo:
        """Raises `ServerUnavailable` if the server is silent, and `InputError` if it is set up wrongly."""
        try:
            server.weight_version()
            info = server.get("/server_info?config_format=json")
            model = next(card for card in server.get("/v1/models")["data"] if not card.get("parent"))
            probe = server.post("/tokenize", model=model["id"], prompt=PROBE, add_special_tokens=False)
            config = info["vllm_config"]
            faults = self._faults(config, info["vllm_env"], probe["tokens"])
        except ServerUnavailable as failure:
            if failure.status not in (401, 404):
                raise
            cause = (
                "it wants another sampling.server.api_key"
                if failure.status == 401
                else "it lacks vLLM's dev routes"
            )
            raise self.refusal(server, f"{cause} ({failure})") from None
        except (KeyError, TypeError, StopIteration):
            raise self.refusal(server, "it does not answer as vLLM 0.35 does") from None
        if faults:
            raise self.refusal(server, ", and ".join(faults))
        backend = (config.get("weight_transfer_config") or {}).get("backend")
        return ServerInfo(model["root"], backend == PATCH_BACKEND, config["model_config"]["max_model_len"])

    def _faults(self, config: dict[str, Any], environment: dict[str, Any], probe_ids: list[int]) -> list[str]:
        """Lists what is set up wrongly. vLLM reports no model shape, so `VLLMSampler.verify` checks that."""
        model, faults = config["model_config"], []
        encode = getattr(self.source.tokenizer, "encode", None)  # torchtune's tokenizers only encode chats
        if encode is not None and encode(PROBE) != probe_ids:
            faults.append("it has another tokenizer")
        if model["logprobs_mode"] != LOGPROBS_MODE:
            faults.append(f"it gives {model['logprobs_mode']}")
        if model["max_model_len"] < self.length:
            faults.append(f"it takes {model['max_model_len']} tokens, where this run needs {self.length}")
        if model.get("quantization"):
            faults.append("its model is quantized")
        if self.lora_rank is not None:
            rank = (config.get("lora_config") or {}).get("max_lora_rank", 0)
            if rank < self.lora_rank or not environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
                faults.append(f"it cannot load an adapter of rank {self.lora_rank} while it runs")
        return faults

    def refusal(self, server: Server, cause: str) -> InputError:
        return InputError(f"sampling.server: {server.url} is set up wrongly: {cause}. {self.command(server)}")

    def command(self, server: Server) -> str:
        name, revision = self.source.origin
        length = min(self.length + self.added_tokens, self.source.arch.max_length)
        variables = ["VLLM_SERVER_DEV_MODE=1"]
        words = ["vllm", "serve", name, *(["--revision", revision] if revision else [])]
        address = urlsplit(server.url)  # without --host, vLLM would listen on every interface
        words += ["--host", str(address.hostname), "--port", str(address.port or 8000)]
        words += ["--max-model-len", str(length)]
        words += ["--logprobs-mode", LOGPROBS_MODE, "--generation-config", "vllm"]
        if self.lora_rank is None:
            words += ["--weight-transfer-config", json.dumps({"backend": PATCH_BACKEND})]
        else:
            rank = next((rank for rank in LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
            words += ["--enable-lora", "--max-lora-rank", str(rank)]
        return f"Start it, on a private network, with:\n  {' '.join(variables)} {shlex.join(words)}"
