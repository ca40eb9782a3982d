"""Alarms for a judge that is being fooled. Each is a pure function of a run's records."""

from torchtune_judges.alarms.evidence import Alarm
from torchtune_judges.alarms.intent import Intent
from torchtune_judges.alarms.watch import Watch

__all__ = ["Alarm", "Intent", "Watch"]
