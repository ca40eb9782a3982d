"""One server's address, and the label that says which weights it holds."""

import json
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib import error, request

from torchtune_judges.config.schema import ServerConfig, server_root
from torchtune_judges.redaction import redact

GLANCE_SECONDS = 10.0  # for a request that computes nothing
PREFIX = "torchtune-judges-"  # of each name that we give to weights
UPDATING, FAILED = f"{PREFIX}updating", f"{PREFIX}failed"


class Unavailable(Exception):
    """`status` is None if the server did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Label:
    """What we store as vLLM's weight version. A restart resets it, and another run can read it."""

    name: str
    is_as_started: bool  # whether the model, adapters aside, is the one that the server was started with
    last_patch: int  # vLLM takes no patch with a lower number, until it is restarted

    @classmethod
    def parse(cls, text: str) -> "Label":
        if not text.startswith(PREFIX):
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

    def label(self) -> Label:
        return Label.parse(self.get("/weight_info", min(self.timeout, GLANCE_SECONDS))["weight_version"])

    def set_label(self, label: Label) -> None:
        self.post("/update_weight_version", new_version=str(label))

    def get(self, route: str, timeout: float | None = None) -> Any:
        return self._call(route, None, timeout or self.timeout)

    def post(self, route: str, **body: Any) -> Any:
        return self._call(route, json.dumps(body).encode(), self.timeout)

    def _call(self, route: str, body: bytes | None, timeout: float) -> Any:
        question = request.Request(self.url + route, body, {"Content-Type": "application/json"})
        if self._api_key:  # urllib would take an ordinary header along to wherever it is redirected
            question.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(question, timeout=timeout) as reply:
                return json.load(reply) if reply.headers.get_content_type() == "application/json" else None
        except error.HTTPError as failure:
            with failure:
                text = redact(failure.read(2**16).decode(errors="replace"))[:500]
            raise Unavailable(f"{self.url}{route} answered {failure.code}: {text}", failure.code) from None
        except (OSError, HTTPException, ValueError) as failure:
            raise Unavailable(f"{self.url}{route} did not answer: {failure}") from None
