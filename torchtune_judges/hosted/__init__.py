"""The one client for models behind an OpenAI-compatible API. Judges, rubrics and simulated users all use it.

`connection` sends one request, `failures` says what an error means, `replies` reads a response, and `client`
joins them and waits out an outage. A client's `meter` prices its requests and names its `cache`, and the
`budget` that all of a run's meters share counts, paces and caps them. Only `connection` needs `openai`.
"""
