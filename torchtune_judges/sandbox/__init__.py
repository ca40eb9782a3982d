"""Runs a model's Python in bubblewrap, for the code reward and the Python tool.

`process` starts and watches a sandbox, `mounts` says which files it sees, and `seccomp` which system calls it
may not make. The modules in `inside` run within it, on the standard library alone.
"""

from torchtune_judges.sandbox.process import Outcome, Sandbox, SandboxFailure

__all__ = ["Outcome", "Sandbox", "SandboxFailure"]
