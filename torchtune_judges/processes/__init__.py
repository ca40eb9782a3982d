"""Starting, stopping and failing, on all processes together."""

from torchtune_judges.processes.launch import launch
from torchtune_judges.processes.stopping import StopSignal
from torchtune_judges.processes.stops import Stopped
from torchtune_judges.processes.world import World

__all__ = ["StopSignal", "Stopped", "World", "launch"]
