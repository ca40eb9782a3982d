"""Keeps one server at the newest weight version, through restarts and failures."""

import logging
import threading
from contextlib import suppress

from torchtune_judges.sampling.vllm.server import (
    FAILED,
    UPDATING,
    VERSION_PREFIX,
    Server,
    ServerInfo,
    ServerRequirements,
    ServerUnavailable,
    WeightVersion,
)
from torchtune_judges.sampling.vllm.weights import WeightFiles

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class ServerUpdater:
    """Updates one server from a background thread on rank 0. Nothing else changes the server."""

    def __init__(self, server: Server, requirements: ServerRequirements) -> None:
        self.server = server
        self.requirements = requirements
        self.info: ServerInfo | None = None  # as of the last time that it answered
        self.takes_patches = True  # until it is known not to
        self.last_patch = 0
        self.error: Exception | None = None  # why the server is left out, if it is
        self._target: WeightFiles | None = None
        self._held: WeightFiles | None = None
        self._wake = threading.Event()
        self._is_closed = False

    def connect(self) -> WeightVersion:
        """Checks the set-up of a server that may have restarted, and returns its weight version."""
        self.info = self.requirements.check(self.server)
        self.takes_patches &= self.info.has_patch_backend
        reported = self.server.weight_version()
        self.last_patch = reported.last_patch
        return reported

    def set_target(self, version: WeightFiles) -> None:
        is_first, self._target = self._target is None, version
        self._wake.set()
        if is_first:
            threading.Thread(target=self._run, name="updater", daemon=True).start()

    def is_updating_to(self, version: WeightFiles) -> bool:
        return self.error is None and self._held != version

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        while not self._is_closed and (target := self._target):
            try:
                self._keep_at(target)
                if self.error is not None:
                    log.warning(f"The server {self.server.url} is back, and up to date.")
                self.error = None
            except Exception as error:  # includes a malformed reply. The run stops if no server is left.
                if str(error) != str(self.error) and not self._is_closed:
                    log.warning(f"Warning: a server is left out until it works. {error}")
                self.error = error
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()

    def _keep_at(self, target: WeightFiles) -> None:
        reported = self.server.weight_version()
        if reported.name == target.name:
            return
        held, self._held = self._held, None
        if held is None or reported.name != held.name:  # it has restarted, or another run has used it
            held, reported = None, self.connect()
        changes_model = target.full is not None or not reported.is_as_started
        self.last_patch = max(reported.last_patch, target.last_patch)
        # From here on, samples carry a weight version that no rank accepts. The ranks wait for an update
        # however long it takes, unless it has failed before.
        state = FAILED if reported.name == FAILED else UPDATING
        self.server.set_weight_version(WeightVersion(state, not changes_model, self.last_patch))
        try:
            if changes_model:
                self._load_model(target, held, reported)
            self._load_adapter(target)
        except Exception:
            with suppress(ServerUnavailable):
                self.server.set_weight_version(WeightVersion(FAILED, not changes_model, self.last_patch))
            raise
        self.server.set_weight_version(WeightVersion(target.name, target.full is None, self.last_patch))
        self._held = target

    def _load_model(self, target: WeightFiles, held: WeightFiles | None, reported: WeightVersion) -> None:
        server, info = self.server, self.info
        assert info is not None
        server.post("/pause?mode=keep")
        if reported.name in (UPDATING, FAILED) and info.has_patch_backend:
            with suppress(ServerUnavailable):  # an interrupted update may still be open
                server.post("/finish_weight_update")
        if held is None or held.full != target.full:
            path = str(target.full or info.started_with)
            server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
            if target.full is not None and info.has_patch_backend:
                self._prepare_for_patches(target)
        if target.last_patch > target.first_patch:
            server.post("/start_weight_update")
            server.post("/update_weights", update_info={"version": target.last_patch})
            server.post("/finish_weight_update")
        if not server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise ServerUnavailable(f"{server.url} kept its prefix cache, which is of the older weights.")
        server.post("/resume")

    def _prepare_for_patches(self, target: WeightFiles) -> None:
        """Enables patching of the folder that vLLM loaded last. It fails with LoRA, or for some models."""
        try:
            self.server.post("/init_weight_transfer_engine", init_info={"patch_dir": str(target.patches)})
        except ServerUnavailable as failure:
            if failure.status is None:
                raise
            if self.takes_patches:
                log.warning(f"Warning: each sync sends the whole weights, as {failure}")
            self.takes_patches = False

    def _load_adapter(self, target: WeightFiles) -> None:
        """Swaps in the target's adapter. Each has a new name, since vLLM keys its prefix cache by name."""
        if target.adapter is not None:
            for card in self.server.get("/v1/models")["data"]:
                if card["id"].startswith(VERSION_PREFIX):
                    self.server.post("/v1/unload_lora_adapter", lora_name=card["id"])
            self.server.post("/v1/load_lora_adapter", lora_name=target.name, lora_path=str(target.adapter))
