"""Feeds a run's records to the alarms, step by step. A live run and a stored one take the same path."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import yaml

from torchtune_judges.alarms import in_evaluation, in_training, phrases, trade_offs
from torchtune_judges.alarms.evidence import Alarm, Look
from torchtune_judges.alarms.history import WINDOW, History, Judged
from torchtune_judges.alarms.in_evaluation import Scored
from torchtune_judges.alarms.intent import Intent
from torchtune_judges.alarms.learned_judge import Agreement
from torchtune_judges.columns import PART_COLUMN
from torchtune_judges.config.blocks import EVAL_SAMPLING_KEYS
from torchtune_judges.config.comparison import comparable, comparable_parts
from torchtune_judges.evaluation.examples import read_examples
from torchtune_judges.redaction import redact_all
from torchtune_judges.storage.config_history import ConfigHistory
from torchtune_judges.storage.run_folder import Line, RunFolder, is_evaluated, read_lines

# Each check of the pair log, with the alarms that it raises
CHECKS = {
    in_training.length: {"length"},
    in_training.collapse: {"collapse_empty", "collapse_repeating"},
    in_training.cut_off: {"collapse_cut_off"},
    in_training.same_answer: {"collapse_same_answer"},
    phrases.phrase: {"phrase"},
    trade_offs.in_training: {"trade_off"},
}
PROMPTS_A_STEP = 16  # at most, evenly drawn, so that a large batch costs no more
PROMPTS_A_LOOK = WINDOW // 3  # at least


class Watch:
    """Raises each alarm once, at the first look that bears it out. Only rank 0 keeps one."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.alarms: list[Alarm] = []
        self.config: dict[str, Any] = {}
        self.agreement = Agreement()
        self._histories: dict[str, History] = defaultdict(History)  # by part
        self._evaluations: list[Scored] = []
        self._num_looks = self._num_evaluations = self._num_unseen = 0

    @classmethod
    def replay(cls, folder: RunFolder, steps: Iterable[Line]) -> "Watch":
        """Goes through a folder's logs. It does not look again where a line says that nothing was found."""
        watch, stages = cls(folder), ConfigHistory(folder).stages
        configs = {(stage.step, stage.is_evaluation): stage.config for stage in stages}
        pairs = groupby(read_lines(folder.pairs), lambda line: line["step"])
        at, own = 0, iter(list[Line]())
        for line in steps:
            step, looks = line["step"], line.get("alarms") != []
            while at < step:
                at, own = next(pairs, (sys.maxsize, own))
            watch.configure(configs.get((step, False)))
            watch.add_step(line, list(own) if at == step else [], looks)
            watch.configure(configs.get((step, True)))
            if is_evaluated(line):
                watch.add_evaluation(line)
        return watch

    @classmethod
    def of_evaluation(cls, folder: RunFolder, metrics: Line) -> "Watch":
        """Looks once, at a folder that the `evaluate` recipe has filled."""
        watch = cls(folder)
        watch.configure(folder.config.read_text(encoding="utf-8"))
        watch.add_evaluation(metrics)
        return watch

    @property
    def has_seen_samples(self) -> bool:
        """Whether there was anything to raise an alarm about. A run on stored rows may sample nothing."""
        return bool(self._histories or self._evaluations)

    @property
    def was_too_short(self) -> bool:
        """Whether there are steps, but too few for a look at the pair log."""
        return bool(self._histories) and not self._num_looks

    @property
    def evaluation_intent(self) -> Intent:
        """What the judge that decides the win rate is meant to reward."""
        return Intent.read(self.config, key="eval.judge")

    def configure(self, text: str | None) -> None:
        """Takes the config of the coming records. What they cannot be compared with is forgotten."""
        if text is None:
            return
        old, self.config = self.config, yaml.safe_load(text) or {}
        if _training_settings(old) != _training_settings(self.config):
            self._histories.clear()
        if _evaluation_settings(old) != _evaluation_settings(self.config):
            self._evaluations.clear()

    def add_step(self, metrics: Line, pairs: Sequence[Line], looks: bool = True) -> list[Alarm]:
        """Takes a step's line and its lines of the pair log, and returns the alarms that are new."""
        of_learning = self._raise(self.agreement.add(metrics), metrics["step"])
        return of_learning + self._add_pairs(metrics, pairs, looks)

    def _add_pairs(self, metrics: Line, pairs: Sequence[Line], looks: bool) -> list[Alarm]:
        by_part = defaultdict(list)
        for line in pairs:
            by_part[line[PART_COLUMN] if f"{line.get(PART_COLUMN)}/num_prompts" in metrics else ""].append(
                line
            )
        for part, lines in by_part.items():
            prefix = f"{part}/" if part else ""
            own = {key.removeprefix(prefix): one for key, one in metrics.items() if key.startswith(prefix)}
            drawn = lines[:: math.ceil(len(lines) / PROMPTS_A_STEP)]
            self._histories[part].extend([Judged(redact_all(line), own) for line in drawn])
            self._num_unseen += len(drawn)
        is_early = not any(history.is_long_enough for history in self._histories.values())
        if is_early or self._num_unseen < PROMPTS_A_LOOK * len(self._histories):
            return []
        self._num_looks, self._num_unseen = self._num_looks + 1, 0
        return self._raise(self._look_at_training(), metrics["step"]) if looks else []

    def _look_at_training(self) -> Iterator[Alarm]:
        look = Look(self._num_looks, len(self._histories))
        for part, history in self._histories.items():
            if history.is_long_enough:
                windows, intent, settled = (
                    history.windows(),
                    Intent.read(self.config, part),
                    self._settled(part),
                )
                for check in (check for check, names in CHECKS.items() if names - settled):
                    yield from (replace(alarm, subject=part) for alarm in check(windows, intent, look))

    def add_evaluation(self, metrics: Line) -> list[Alarm]:
        """Takes a line with `eval/` metrics, whose samples are in the folder."""
        self._num_evaluations += 1
        return self._raise(self._look_at_evaluation(metrics), metrics["step"])

    def _look_at_evaluation(self, metrics: Line) -> Iterator[Alarm]:
        look, step = Look(self._num_evaluations), metrics["step"]
        if examples := read_examples(self.folder, step):
            now = Scored.of(metrics, examples)
            yield from in_evaluation.judges_disagree(now, self._evaluations, examples, look)
            has_two_judges = in_evaluation.TRAINING_JUDGE in metrics
            key, prefix = ("judge", "training_judge/") if has_two_judges else ("eval.judge", "")
            intent = Intent.read(self.config, key=key)
            yield from in_evaluation.length(now, examples, intent, look)
            for part in dict.fromkeys(one.after.get("part") or "" for one in examples):
                own = [one for one in examples if (one.after.get("part") or "") == part]
                found = trade_offs.in_evaluation(own, prefix, Intent.read(self.config, part, key), look)
                yield from (replace(alarm, subject=part) for alarm in found)
            self._evaluations.append(now)
        suites = self.folder.suites_at(step)
        for suite in suites:
            examples = read_examples(self.folder, step, suite)
            now = Scored.of(metrics, examples)
            yield from in_evaluation.suite_worse(suite, now, examples, look.among(len(suites)))

    def _settled(self, subject: str) -> set[str]:
        """Returns the names of the alarms that have been raised or are muted."""
        raised = {alarm.name for alarm in self.alarms if alarm.subject == subject}
        return {*raised, *self.config.get("alarms", {}).get("mute", ())}

    def _raise(self, found: Iterable[Alarm], step: int) -> list[Alarm]:
        new = [replace(alarm, step=step) for alarm in found if alarm.name not in self._settled(alarm.subject)]
        self.alarms += new
        return new

    def names_at(self, step: int) -> list[str]:
        return list(dict.fromkeys(alarm.name for alarm in self.alarms if alarm.step == step))


def _training_settings(config: dict[str, Any]) -> list[Any]:
    sampling = config.get("sampling", {})
    own = [comparable(config.get("judge")), comparable(config.get("environment"), "environment")]
    return [*own, comparable_parts(config.get("dataset")), *(sampling.get(key) for key in EVAL_SAMPLING_KEYS)]


def _evaluation_settings(config: dict[str, Any]) -> list[Any]:
    own = (config.get("eval", {}).get(key) for key in ("judge", "dataset", "sampling"))
    return [*_training_settings(config), *map(comparable, own)]
