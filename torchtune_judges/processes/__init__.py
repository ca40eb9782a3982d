"""Starts, stops and fails all ranks together."""

from torchtune_judges.processes.launch import launch
from torchtune_judges.processes.shutdown import StopSignal
from torchtune_judges.processes.world import Stopped, World

__all__ = ["StopSignal", "Stopped", "World", "launch"]
