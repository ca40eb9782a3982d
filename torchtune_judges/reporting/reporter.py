"""Writes each step to the run's folder, the metric logger and the progress bar. Only rank 0 writes."""

import re
import resource
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from tqdm import tqdm

from torchtune_judges.config.components import build
from torchtune_judges.config.schema import OutputKeys
from torchtune_judges.config.secrets import public_omegaconf
from torchtune_judges.errors import RunError, printable
from torchtune_judges.evaluation.best import describe_best
from torchtune_judges.evaluation.metrics import is_criterion
from torchtune_judges.hosted.usage import describe_total
from torchtune_judges.judges import Judgement
from torchtune_judges.processes import World
from torchtune_judges.redaction import MASK, redact
from torchtune_judges.reporting import alarms
from torchtune_judges.reporting.alarms import ToolFailures, entropy_advice
from torchtune_judges.reporting.pair_log import pair_line, step_metrics
from torchtune_judges.reporting.summary import describe_change, describe_in_a_line
from torchtune_judges.storage.config_history import ConfigHistory, Stage
from torchtune_judges.storage.run_folder import Line, RunFolder, read_lines, write_lines


class Reporter:
    def __init__(
        self, folder: RunFolder, cfg: OutputKeys, world: World, first_step: int, last_step: int
    ) -> None:
        self.folder = folder
        self.cfg = cfg
        self.world = world
        self.logger: Any = None
        self.tools = ToolFailures()
        self.since_warning: deque[Line] = deque(maxlen=alarms.WINDOW)
        self.first_and_last: list[Line] | None = []  # steps to check entropy on; None after the warning
        if world.is_main:
            self.first_and_last = list(islice(read_lines(folder.metrics), alarms.WINDOW))
            self.history, self.stage = ConfigHistory(folder), Stage.of(cfg)
            if first_step == 0:
                folder.write_logs(lambda: self.history.note(self.stage, 1))
            if cfg.metric_logger is not None:
                self.logger = build(cfg.metric_logger, "metric_logger")
                self.logger.log_config(public_omegaconf(cfg, resolvable=False))
        self.bar = tqdm(desc="Training", total=last_step, initial=first_step, disable=not world.is_main)

    def log_step(
        self, step: int, judgements: Sequence[Judgement], num_dropped: int, metrics: Mapping[str, Any]
    ) -> None:
        """Logs a step from this rank's judgements and all ranks' metrics. Every rank must call this."""
        costs = {key: value for key, value in metrics.items() if key.startswith("seconds/")}
        costs["peak_memory_gib"] = _peak_memory_gib(self.world.device)
        parts = self.world.gather_on_main((judgements, num_dropped, costs))
        if not self.world.is_main:
            return
        everyone = sorted((j for part in parts for j in part[0]), key=lambda j: j.rollout.prompt.place)
        line: Line = {"step": step, "loss": None, "kl": None, **step_metrics(everyone), **metrics}
        line["dropped_prompts"] = sum(part[1] for part in parts)
        line |= {key: max(part[2].get(key, 0) for part in parts) for key in costs}
        self.folder.write_logs(
            lambda: self.history.note(self.stage, step),
            lambda: write_lines(self.folder.pairs, [pair_line(step, judgement) for judgement in everyone]),
            lambda: write_lines(self.folder.metrics, [line]),
        )

        numbers = {key: value for key, value in line.items() if value is not None and key != "step"}
        if step % self.cfg.log_every_n_steps == 0:
            self._send(numbers, step)
        shown = [
            key
            for key in numbers
            if key in ("loss", "num_pairs", "completion_tokens")
            or (key.startswith("rewards/") and not is_criterion(key, numbers))
        ]
        self.bar.set_postfix({key: numbers[key] for key in shown}, refresh=False)
        self.bar.update()
        for warning in self.tools.watch(everyone):
            self.bar.write(printable(f"Warning: {warning}"), file=sys.stderr)
        self.since_warning.append(line)
        if advice := alarms.tie_advice(self.since_warning):
            self.bar.write(f"Warning: {advice}", file=sys.stderr)
            self.since_warning.clear()
        if (steps := self.first_and_last) is not None:
            steps[alarms.WINDOW :] = [*steps[alarms.WINDOW :], line][-alarms.WINDOW :]
            if advice := entropy_advice(steps):
                self.bar.write(f"Warning: {advice}", file=sys.stderr)
                self.first_and_last = None

    def log_evaluation(self, step: int, metrics: Line, is_best: bool = False) -> None:
        if self.world.is_main:
            self.folder.write_logs(lambda: self.history.note(self.stage, step, is_evaluation=True))
            self.folder.add_to_last_metrics(metrics)
            self.bar.write(describe_in_a_line(step, metrics) + (", kept in best/" if is_best else ""))
        self._send({key: value for key, value in metrics.items() if value is not None}, step)

    def _send(self, numbers: Line, step: int) -> None:
        if self.logger is not None:
            self.logger.log_dict({_name_for(self.logger, key): numbers[key] for key in numbers}, step=step)

    def close(self) -> None:
        self.bar.close()
        if self.logger is not None:
            self.logger.close()

    def summarize(self) -> None:
        """Ends a finished run by printing what it changed, and writing its report."""
        if not self.world.is_main:
            return
        from torchtune_judges.reporting.report import write_report  # matplotlib would slow every start

        self.folder.unfinished.unlink(missing_ok=True)
        steps = list(read_lines(self.folder.metrics))
        if steps and "eval/win_rate" in steps[-1]:
            print(f"\n{describe_change(self.folder, steps[-1])}\n")
        if usage := describe_total(steps):
            print(f"Hosted models answered {usage}.")
        report, reason = write_report([self.folder.path]), alarms.why_untrained(steps)
        if reason is None:
            print(f"The trained model is in {self.folder.result}")
        elif alarms.judge_never_answered(steps):
            raise RunError(
                f"Nothing was trained, as the judge never answered. {reason}\nThe report is {report}"
            )
        else:
            print(f"Nothing was trained, so {self.folder.result} is the starting model. {reason}")
        if best := describe_best(self.folder, steps):
            print(printable(f"The best model, {best}, is in {self.folder.best}"))
        for warning in self.tools.active_warnings():
            print(printable(f"Warning: {warning}"), file=sys.stderr)
        print(f"The report is {report}")


def _name_for(logger: Any, key: str) -> str:
    """Returns a metric's name for the logger: redacted, and without characters that MLflow would refuse."""
    name = redact(key, MASK)
    if not any("mlflow" in kind.__name__.lower() for kind in type(logger).__mro__):
        return name
    return re.sub(r"[^\w\-. /]|\.(?=[./]|$)|/(?=/|$)", "_", name.replace("@", "_at_"))[:250]


def _peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
