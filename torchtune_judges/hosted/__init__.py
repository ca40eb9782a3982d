"""The one client for models behind an OpenAI-compatible API. LLM judges and simulated users both use it.

`connection` sends one request, `failures` says what an error means, `replies` reads a response, and `client`
joins them and waits out an outage.
"""

from torchtune_judges.errors import InputError

try:
    import openai  # noqa: F401
except ImportError:
    raise InputError(
        "A judge or a user on a server needs the openai package. "
        "In the project's folder, run: pip install '.[llm]'"
    ) from None

from torchtune_judges.hosted.client import ChatClient, request_fields

__all__ = ["ChatClient", "request_fields"]
