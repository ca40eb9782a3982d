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

from torchtune_judges.alarms import Alarm, Watch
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
from torchtune_judges.reporting import health
from torchtune_judges.reporting.health import ToolFailures, entropy_advice
from torchtune_judges.reporting.pair_log import pair_line, step_metrics
from torchtune_judges.reporting.summary import (
    describe_alarm,
    describe_in_a_line,
    describe_result,
)
from torchtune_judges.storage.config_history import ConfigHistory, Stage
from torchtune_judges.storage.run_folder import Line, RunFolder, is_evaluated, read_lines, write_lines


class Reporter:
    def __init__(
        self, folder: RunFolder, cfg: OutputKeys, world: World, first_step: int, last_step: int
    ) -> None:
        self.folder = folder
        self.cfg = cfg
        self.world = world
        self.logger: Any = None
        self.tools = ToolFailures()
        self.since_warning: deque[Line] = deque(maxlen=health.WINDOW)
        self.first_and_last: list[Line] | None = []  # steps to check entropy on; None after the warning
        if world.is_main:
            self.first_and_last = list(islice(read_lines(folder.metrics), health.WINDOW))
            self.history, self.stage = ConfigHistory(folder), Stage.of(cfg)
            self.watch = Watch.replay(folder, read_lines(folder.metrics))
            self.watch.configure(self.stage.config)
            if first_step == 0:
                folder.write_logs(lambda: self.history.note(self.stage, 1))
            if cfg.metric_logger is not None:
                self.logger = build(cfg.metric_logger, "metric_logger")
                self.logger.log_config(public_omegaconf(cfg, resolvable=False))
        self.has_ended_early = False
        self.bar = tqdm(desc="Training", total=last_step, initial=first_step, disable=not world.is_main)

    def log_step(
        self, step: int, judgements: Sequence[Judgement] | None, num_dropped: int, metrics: Mapping[str, Any]
    ) -> None:
        """Logs a step from this rank's judgements and all ranks' metrics. Every rank must call this.

        A step on stored rows has None for its judgements.
        """
        costs = {key: value for key, value in metrics.items() if key.startswith("seconds/")}
        costs["peak_memory_gib"] = _peak_memory_gib(self.world.device)
        parts = self.world.gather_on_main((judgements or (), num_dropped, costs))
        if not self.world.is_main:
            return
        everyone = sorted((j for part in parts for j in part[0]), key=lambda j: j.rollout.prompt.place)
        of_samples = {} if judgements is None else {"kl": None, **step_metrics(everyone)}
        line: Line = {"step": step, "loss": None, **of_samples, **metrics}
        line["dropped_rows" if judgements is None else "dropped_prompts"] = sum(part[1] for part in parts)
        line |= {key: max(part[2].get(key, 0) for part in parts) for key in costs}
        pairs = [pair_line(step, judgement) for judgement in everyone]
        alarms = self.watch.add_step(line, pairs)
        self.folder.write_logs(
            lambda: self.history.note(self.stage, step),
            lambda: write_lines(self.folder.pairs, pairs) if of_samples else None,
            lambda: write_lines(self.folder.metrics, [line | {"alarms": self.watch.names_at(step)}]),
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
        self._announce(alarms, step)
        for warning in self.tools.watch(everyone):
            self.bar.write(printable(f"Warning: {warning}"), file=sys.stderr)
        self.since_warning.append(line)
        if advice := health.tie_advice(self.since_warning):
            self.bar.write(f"Warning: {advice}", file=sys.stderr)
            self.since_warning.clear()
        if (steps := self.first_and_last) is not None:
            steps[health.WINDOW :] = [*steps[health.WINDOW :], line][-health.WINDOW :]
            if advice := entropy_advice(steps):
                self.bar.write(f"Warning: {advice}", file=sys.stderr)
                self.first_and_last = None

    def log_evaluation(self, step: int, metrics: Line, is_best: bool = False) -> None:
        if self.world.is_main:
            self.folder.write_logs(lambda: self.history.note(self.stage, step, is_evaluation=True))
            alarms = self.watch.add_evaluation({"step": step, **metrics})
            self.folder.add_to_last_metrics(metrics | {"alarms": self.watch.names_at(step)})
            self.bar.write(describe_in_a_line(step, metrics) + (", kept in best/" if is_best else ""))
            self._announce(alarms, step)
        self._send({key: value for key, value in metrics.items() if value is not None}, step)

    def log_early_end(self, paid: Line) -> None:
        """Notes that `eval.patience` has run out. `paid` counts steps that were judged ahead in vain."""
        self.has_ended_early = True
        if paid and self.world.is_main:
            self.folder.add_to_last_metrics(paid)

    def _announce(self, alarms: Sequence[Alarm], step: int) -> None:
        for alarm in alarms:
            self.bar.write(describe_alarm(alarm), file=sys.stderr)
        if alarms:  # loggers take only numbers
            self._send({f"alarms/{alarm.name}": 1 for alarm in alarms}, step)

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
        evaluation = steps[-1] if steps and is_evaluated(steps[-1]) else {}
        if evaluation or self.watch.alarms or self.watch.agreement.num_comparisons:
            print(f"\n{describe_result(evaluation, self.watch)}\n")
        if self.has_ended_early:
            print(f"The run ended at step {evaluation['step']}, as eval.patience ran out without a new best.")
        if usage := describe_total(steps):
            print(f"Hosted models answered {usage}.")
        if dropped := sum(line.get("dropped_rows", 0) for line in steps):
            print(f"Warning: {dropped:,} rows were skipped when their step came.", file=sys.stderr)
        report, reason = write_report([self.folder.path]), health.why_untrained(steps)
        if reason is None:
            print(f"The trained model is in {self.folder.result}")
        elif health.judge_never_answered(steps):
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
