"""Starts sandboxes, reads their output, and ends them at their limits."""

import json
import math
import os
import platform
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Annotated, Any

import psutil
from pydantic import Field

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.sandbox import mounts
from torchtune_judges.sandbox.seccomp import ARCHITECTURES, seccomp_filter

Timeout = Annotated[float, Field(gt=0, le=3600, description="a number of seconds above 0 and at most 3600")]
Megabytes = Annotated[int, Field(ge=64, le=2**20, description="a whole number from 64 to 1048576")]

MAX_OUTPUT_BYTES = 2**20
MAX_THREADS = 64
MAX_WORKERS = 16  # by default, on one rank
START_SECONDS = 30.0
POLL_SECONDS = 0.05
ISOLATION = [
    "--unshare-all",
    "--die-with-parent",
    "--new-session",
    "--cap-drop",
    "ALL",
    "--hostname",
    "sandbox",
]
ENVIRONMENT = {
    "HOME": "/tmp",
    "LD_LIBRARY_PATH": os.pathsep.join(map(str, mounts.PYTHON_LIBRARIES)),
    "PYTHONPATH": mounts.PACKAGES,
    "PYTHONHASHSEED": "0",  # so that a set's order, and with it a reward, is the same in every run
    "PYTHONUTF8": "1",
    # Each further thread and arena reserves address space, which counts as memory.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
HOW_TO_GET_ONE = (
    "It needs Linux and bubblewrap 0.7 or newer: `apt install bubblewrap`, or conda-forge's `bubblewrap`. "
    "The system must also allow user namespaces: docs/checkers.md says how, for Docker and Ubuntu. Code is "
    "never run without a sandbox."
)


class SandboxFailure(RunError):
    """The sandbox itself failed, which says nothing about the program."""


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    status: int
    exceeded: str | None = None  # describes the limit at which the program was ended

    @property
    def failure(self) -> str | None:
        """Why the program failed, in one line, or None if it ended well."""
        if self.exceeded or not self.status:
            return self.exceeded
        return (
            self.stderr.strip().rpartition("\n")[2][:200] or f"The program exited with status {self.status}."
        )


class Sandbox:
    """Runs programs from any thread, each in a new sandbox. Creating one fails if no sandbox can start."""

    def __init__(self, timeout: float, memory_mb: int, packages: Sequence[str], workers: int | None) -> None:
        bwrap, self.timeout = shutil.which("bwrap"), timeout
        if sys.platform != "linux" or platform.machine() not in ARCHITECTURES or bwrap is None:
            cause = "bwrap is not on the PATH" if bwrap is None else f"this machine is {platform.machine()}"
            raise InputError(f"no sandbox can start: {cause}. {HOW_TO_GET_ONE}")
        files = mounts.package_files(packages)
        self.modules = sys.stdlib_module_names | {name.partition(".")[0] for name in files}
        self.workers = workers or _cores_per_rank()
        self._slots = threading.Semaphore(self.workers)
        self._bwrap, self._mounts = bwrap, mounts.mount_options(files)
        self._limits = {
            "RLIMIT_AS": memory_mb * 2**20,
            "RLIMIT_FSIZE": mounts.TMP_BYTES,
            "RLIMIT_NOFILE": 64,
            "RLIMIT_CORE": 0,
            "RLIMIT_CPU": math.ceil(MAX_THREADS * timeout + START_SECONDS),  # in case nothing watches it
        }
        try:
            self.run("")
        except SandboxFailure as failure:
            raise InputError(f"no sandbox can start: {failure} {HOW_TO_GET_ONE}") from None

    def run(self, code: str, stdin: str = "", echo: bool = False, max_output: int = 0) -> Outcome:
        """Runs a script. With `echo`, it prints the value of a last expression, as a notebook does."""
        with self._slots, self._start({"role": "script", "code": code, "echo": echo}, stdin) as process:
            return self._watch([process], max(max_output, MAX_OUTPUT_BYTES))

    def run_tests(self, tests: Mapping[str, Any], solution: Mapping[str, Any]) -> Outcome:
        """Runs tests and a solution in two sandboxes, joined by a socket, and returns the tests' outcome.

        Each mapping holds the arguments of its role in `inside/runner.py`.
        """
        with self._slots, ExitStack() as stack:
            ends = [stack.enter_context(end) for end in socket.socketpair()]
            jobs = [{"role": "tests", **tests}, {"role": "solution", **solution}]
            processes = [
                stack.enter_context(self._start(job, "", end)) for job, end in zip(jobs, ends, strict=True)
            ]
            for end in ends:
                end.close()  # or neither would notice that the other has ended
            return self._watch(processes, MAX_OUTPUT_BYTES)

    @contextmanager
    def _start(
        self, job: Mapping[str, Any], stdin: str, channel: socket.socket | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Yields a sandbox once its runner has set the limits, and ends it afterwards."""
        job = {**job, "limits": self._limits, **({"channel": channel.fileno()} if channel else {})}
        try:
            process = self._spawn(json.dumps(job).encode(), stdin.encode(errors="replace"), channel)
        except OSError as error:
            raise SandboxFailure(f"{error}.") from None
        try:
            _wait_until_ready(process)
            yield process
        finally:
            if process.stdout and not process.stdout.closed:
                _end(process)

    def _spawn(self, job: bytes, stdin: bytes, channel: socket.socket | None) -> subprocess.Popen[bytes]:
        with (
            _read_only(seccomp_filter(platform.machine())) as rules,
            _read_only(job) as job_file,
            _read_only(stdin) as stdin_file,
            _read_only(stdin) as stdin_copy,  # for a program that opens /dev/stdin
        ):
            options = ["--seccomp", str(rules.fileno()), "--file", str(stdin_copy.fileno()), "/dev/stdin"]
            python = [str(mounts.PYTHON), "-S", f"{mounts.RUNNER}/runner.py", str(job_file.fileno())]
            return subprocess.Popen(
                [self._bwrap, *ISOLATION, *options, *self._mounts, *python],
                bufsize=0,
                stdin=stdin_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=ENVIRONMENT,
                pass_fds=[one.fileno() for one in (rules, job_file, stdin_copy, channel) if one],
                start_new_session=True,  # Ctrl-C is for the trainer to handle
            )

    def _watch(self, processes: list[subprocess.Popen[bytes]], max_output: int) -> Outcome:
        """Reads all output until the first process ends, or any exceeds a limit."""
        first, exceeded, start = processes[0], None, time.monotonic()
        output = {pipe: bytearray() for one in processes for pipe in (one.stdout, one.stderr) if pipe}
        next_count = start + POLL_SECONDS
        with selectors.PollSelector() as selector:
            for pipe, text in output.items():
                selector.register(pipe, selectors.EVENT_READ, text)
            # bubblewrap holds the pipes too, so a program cannot close them early.
            awaited = {pipe for pipe in (first.stdout, first.stderr) if pipe}
            while awaited and not exceeded:
                for key, _ in selector.select(POLL_SECONDS):
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        awaited -= {selector.unregister(key.fileobj).fileobj}
                if sum(map(len, output.values())) > max_output:
                    exceeded = f"The program printed over {max_output:,} bytes."
                elif (now := time.monotonic()) > start + self.timeout and first.poll() is None:
                    exceeded = f"The program ran for over {self.timeout:g} s."
                elif now > next_count:
                    next_count = now + POLL_SECONDS
                    if max(map(_num_threads, processes)) > 1 + MAX_THREADS:
                        exceeded = f"The program started over {MAX_THREADS} threads."
        if not exceeded:
            first.wait()
        # A program's own death by a signal is a status above 128. It cannot reach bubblewrap itself.
        if killed := [status for one in processes if (status := one.poll() or 0) < 0]:
            raise SandboxFailure(f"bubblewrap was ended by signal {-killed[0]}.")
        stdout, stderr, *_ = (text.decode(errors="replace") for text in output.values())
        return Outcome(stdout, stderr, first.returncode or 0, exceeded)


def _wait_until_ready(process: subprocess.Popen[bytes]) -> None:
    """Waits for the runner's first byte. Whatever goes wrong after it is the program's doing."""
    assert process.stdout is not None
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if not selector.select(START_SECONDS):
            raise SandboxFailure(f"it did not start within {START_SECONDS:g} s.")
    if not process.stdout.read(1):
        cause = process.communicate()[1].decode(errors="replace").strip().rstrip(".")[-300:]
        raise SandboxFailure(f"{cause or f'bubblewrap exited with status {process.returncode}'}.")


def _end(process: subprocess.Popen[bytes]) -> None:
    """Kills a sandbox, and waits for its pipes to close, which they do once all within it has ended."""
    with process, suppress(subprocess.TimeoutExpired):
        process.kill()
        process.communicate(timeout=START_SECONDS)


def _read_only(content: bytes) -> IO[bytes]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return open(file.name, "rb")


def _num_threads(process: subprocess.Popen[bytes]) -> int:
    with suppress(psutil.Error):  # it has just ended
        return max(
            (one.num_threads() for one in psutil.Process(process.pid).children(recursive=True)), default=0
        )
    return 0


def _cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, cores), MAX_WORKERS)
