"""Keeps the model of a run's best evaluation in `best/`."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from torchtune_judges.config.blocks import EVAL_SAMPLING_KEYS
from torchtune_judges.config.comparison import comparable, comparable_parts
from torchtune_judges.config.schema import RunConfig
from torchtune_judges.errors import InputError, RunError, suggest
from torchtune_judges.evaluation.metrics import EPISODE_MEASURES, MEASURES, Metrics, metric_names, pass_sizes
from torchtune_judges.evaluation.prompt_sets import PromptSet
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.processes import World
from torchtune_judges.storage.ownership import BEST_RECORD, read_record
from torchtune_judges.storage.run_folder import Line, RunFolder, read_lines
from torchtune_judges.training.export import write_model

log = logging.getLogger(__name__)

LOWER_IS_BETTER = re.compile(r"(?<!rewards)/(truncated_rate|abstain_rate|tool_errors|loss)(_low|_high)?$")


class BestModel:
    """Chooses and writes the best model. A resume needs only the record written with it in `best/`."""

    def __init__(
        self,
        cfg: RunConfig,
        sets: Sequence[PromptSet],
        folder: RunFolder,
        environment_rewards: Sequence[str] = (),
        scored: Sequence[str] = (),
    ) -> None:
        self.metric = str(cfg.eval.best_metric)
        self.minimize = cfg.eval.minimize or LOWER_IS_BETTER.search(self.metric) is not None
        self.folder = folder
        self.seed = cfg.seed
        self._since = 0  # the step at which the selection last restarted
        suite = re.sub(r"^eval/(change/)?", "", self.metric).partition("/")[0]
        suite = suite if suite in cfg.eval.suites else ""
        if not (own := next((one for one in sets if one.suite == suite), None)):
            raise InputError(f"eval.keep_best: no prompt is left to measure {self.metric} on.")
        prompts, sampling = own.prompts, own.sampling
        of_episodes = (*EPISODE_MEASURES, *environment_rewards) if cfg.environments else ()
        if self.metric.rpartition("/")[2] not in of_episodes:  # those are checked at the first evaluation
            _check_metric(self.metric, sets, scored)
        # Metrics can be compared only while these stay the same.
        settings = [getattr(sampling, key) for key in EVAL_SAMPLING_KEYS]
        judge = cfg.eval.suites[suite].judge if own.suite else cfg.eval.judge or cfg.judge
        blocks = [comparable(judge), comparable(cfg.environment, "environment")]
        blocks += [of_parts] if (of_parts := comparable_parts(cfg.dataset)) else []
        blocks += [comparable(cfg.judge)] if "training_judge/" in self.metric else []
        blocks += [comparable(getattr(cfg, "loss", None))] if scored else []
        rows = [(prompt.messages, dict(prompt.columns), dict(prompt.template_options)) for prompt in prompts]
        self.evaluation = _digest(settings, blocks, rows)
        self._in_format_3 = _digest(settings, _as_in_format_3(judge), [prompt.content for prompt in prompts])

    def consider(
        self, step: int, metrics: Metrics, policy: LanguageModel, source: ModelSource, world: World
    ) -> bool:
        """Keeps the policy if it is the best so far, and returns whether it is. Every rank must call this."""
        if self.metric not in metrics:
            known = [f"eval/{name}" for name in metric_names(metrics)]
            raise RunError(
                f"eval.keep_best: there is no {self.metric}. {suggest(self.metric, known, 'Metrics')}"
            )
        winner = world.from_main(self._new_winner(step, metrics) if world.is_main else None)
        if winner is None:
            return False
        best_step, value = winner
        record = {
            "step": best_step,
            "value": value,
            "metric": self.metric,
            "minimize": self.minimize,
            "evaluation": self.evaluation,
            "since": self._since,
        }
        notes = {BEST_RECORD: json.dumps(record, indent=2)}
        starting_seed = None if best_step else self.seed
        write_model(policy, source, self.folder.best, world, notes, True, starting_seed)
        return best_step == step

    def evaluations_since(self) -> int:
        """Counts the metric's logged values after the best one. It is 0 unless the last step is evaluated."""
        kept = read_record(self.folder.best / BEST_RECORD)
        if not (self._is_comparable(kept) and self.metric in self.folder.last_metrics()):
            return 0
        start = max(kept["step"], kept.get("since", 0) - 1)
        later = (line for line in read_lines(self.folder.metrics) if line["step"] > start)
        return sum(line.get(self.metric) is not None for line in later)

    def _is_comparable(self, kept: Line) -> bool:
        is_same = kept.get("evaluation") in (self.evaluation, self._in_format_3)
        return is_same and (kept["metric"], kept["minimize"]) == (self.metric, self.minimize)

    def _new_winner(self, step: int, metrics: Metrics) -> tuple[int, float] | None:
        """Returns the step and metric value of the model to write to `best/`, or None to leave it as is."""
        if (value := metrics[self.metric]) is None:
            return None
        kept = read_record(self.folder.best / BEST_RECORD)
        if self._is_comparable(kept):
            self._since = kept.get("since", 0)
            is_replayed = (step, value) == (kept["step"], kept["value"])  # a resume has repeated this step
            return (step, value) if is_replayed or self._beats(value, kept["value"]) else None
        if kept:
            self._since = step
            log.warning(
                f"Warning: the evaluation has changed, so {self.folder.best} is chosen anew from step {step} "
                f"on. The model that it held is now in {self.folder.set_best_aside()}."
            )
        start = _starting_value(self.metric, metrics)
        return (step, value) if start is None or self._beats(value, start) else (0, start)

    def _beats(self, value: float, other: float) -> bool:
        return value < other if self.minimize else value > other


def describe_best(folder: RunFolder, steps: Sequence[Line]) -> str | None:
    """Describes which model `best/` holds, as in "of step 20 by eval/win_rate"."""
    if not (best := read_record(folder.best / BEST_RECORD)):
        return None
    if not best["step"]:
        rivals = f"no step from {best['since']} on" if best.get("since") else "no step"
        return f"the starting one, as {rivals} beat it by {best['metric']}"
    is_logged = any(
        (line["step"], line.get(best["metric"])) == (best["step"], best["value"]) for line in steps
    )
    return f"of step {best['step']} by {best['metric']}" + ("" if is_logged else " in an earlier attempt")


def _starting_value(metric: str, metrics: Metrics) -> float | None:
    """Returns the starting model's metric value. Against itself, its win rate is 0.5 and any change is 0."""
    if metric.startswith("eval/change/"):
        return 0.0
    own = metrics.get(metric.replace("eval/", "eval/start/", 1))
    return 0.5 if own is None and re.search(r"[/_]win_rate(_low|_high)?$", metric) else own


def _as_in_format_3(value: Any) -> Any:
    """Returns a judge's block in the form that a format 3 best.json was hashed with."""
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not re.search("url|api_key|seconds|timeout|concurren|device", str(key)))
    return {str(key): _as_in_format_3(value[key]) for key in kept}


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:16]


def _check_metric(metric: str, sets: Sequence[PromptSet], scored: Sequence[str]) -> None:
    """Checks that an evaluation will have `metric`. A custom judge's reward names are not known yet."""
    plain = re.sub(r"_(low|high)$", "", metric.replace("eval/change/", "eval/", 1))
    known = [name for own in sets if own.judges for name in _known_metrics(plain, own)]
    known += [f"eval/{name}" for name in scored]
    if plain not in known and metric not in known:
        raise InputError(
            f"eval.keep_best: an evaluation has no {metric}. {suggest(metric, known, 'Metrics')}"
        )


def _known_metrics(plain: str, own: PromptSet) -> list[str]:
    kinds = ["rewards", *(f"pass@{k}" for k in pass_sizes(own.sampling.num_samples))]
    names = list(MEASURES)
    for prefix, judge in own.judges.items():
        rewards = judge.reward_names
        if rewards is None:
            rewards = (
                [re.sub(r"^.*?/(rewards|pass@\d+)/", "", plain)]
                if re.search(r"/(rewards|pass@)", plain)
                else []
            )
        names += [prefix + name for name in ("win_rate", "length_controlled_win_rate", "abstain_rate")]
        names += [f"{prefix}{kind}/{reward}" for kind in kinds for reward in rewards]
    parts = ["", *dict.fromkeys(f"{prompt.part}/" for prompt in own.prompts if prompt.part)]
    start = f"eval/{own.suite}/" if own.suite else "eval/"
    return [f"{start}{part}{name}" for part in parts for name in names]
