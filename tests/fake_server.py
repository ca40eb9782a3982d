"""A chat server on loopback, whose answers a test scripts."""

import json
import math
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chat(text, finish_reason="stop", **top):
    logprobs = {"content": [{"top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in top.items()]}]}
    return 200, json.dumps(
        {
            "choices": [
                {
                    "message": {"content": text},
                    "finish_reason": finish_reason,
                    "logprobs": logprobs if top else None,
                }
            ]
        }
    )


def prefer_shorter(question):
    _, first, second = (text for _, text in re.findall(r"^(```+)\n(.*?)\n\1$", question, re.S | re.M))
    return chat("A", A=0.9, B=0.1) if len(first) <= len(second) else chat("B", A=0.1, B=0.9)


def grade(question):
    """Grades a criterion that reads "Has X" or "Is odd", and is unreadable on any other."""
    _, response = (text for _, text in re.findall(r"^(```+)\n(.*?)\n\1$", question, re.S | re.M))
    verb, _, word = question.rpartition("Criterion: ")[2].partition(" ")
    if verb not in ("Has", "Is"):
        return chat("Hard to say.")
    is_met = word in response if verb == "Has" else len(response) % 2
    return chat(f"I looked for <b>{word}</b>.\nVerdict: {'yes' if is_met else 'no'}")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        self.server.path, self.server.headers = self.path, self.headers
        status, body = self.server.answer(request["messages"][-1]["content"])
        if status is None:  # it hangs up
            return
        if status == 200 and self.server.counts_tokens:
            body = self.server.with_usage(request, body)
        with suppress(ConnectionError):  # the client may have timed out
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header(*self.server.retry_after)
            self.end_headers()
            for part in [body] if isinstance(body, str) else body:
                self.wfile.write(part.encode())

    def log_message(self, *args):
        pass


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.answer = prefer_shorter
        self.counts_tokens = False
        self.usage = []  # each answer's input and output tokens
        self.retry_after = ("retry-after-ms", "1")
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def with_usage(self, request, body):
        inputs, outputs = sum(len(message["content"]) for message in request["messages"]), 1 + len(body) % 7
        self.usage.append((inputs, outputs))
        return json.dumps(
            json.loads(body) | {"usage": {"prompt_tokens": inputs, "completion_tokens": outputs}}
        )

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()
