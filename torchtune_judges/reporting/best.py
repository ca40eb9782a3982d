"""Keeps the model of a run's best evaluation in `best/`."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torchtune_judges.config.schema import EVAL_SAMPLING_KEYS, OnlineConfig
from torchtune_judges.errors import InputError, RunError, suggest
from torchtune_judges.judges import BatchJudge
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.ownership import BEST_RECORD, read_record
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt
from torchtune_judges.reporting.figures import MEASURES, Metrics, figure_names, pass_sizes
from torchtune_judges.reporting.pair_log import EPISODE_MEASURES
from torchtune_judges.run_folder import RunFolder
from torchtune_judges.training.export import write_model

log = logging.getLogger(__name__)

PLUMBING = re.compile("url|api_key|seconds|timeout|concurren|device")


class BestModel:
    """The record in `best/` appears together with its weights, and is all that a resumed run needs."""

    def __init__(
        self,
        cfg: OnlineConfig,
        prompts: Sequence[Prompt],
        judges: Mapping[str, BatchJudge],
        folder: RunFolder,
        environment_rewards: Sequence[str] = (),
    ) -> None:
        self.metric = str(cfg.eval.keep_best)
        self.minimize = cfg.eval.minimize
        self.path = folder.best
        sampling = cfg.eval_sampling
        of_episodes = (*EPISODE_MEASURES, *environment_rewards) if cfg.environment else ()
        if self.metric.rpartition("/")[2] not in of_episodes:  # those are checked at the first evaluation
            _check_metric(self.metric, prompts, judges, sampling.num_samples)
        # Figures can be compared only while these stay the same.
        settings = [getattr(sampling, key) for key in EVAL_SAMPLING_KEYS]
        judge = _without_plumbing(cfg.eval.judge or cfg.judge)
        measured = json.dumps([settings, judge, [prompt.content for prompt in prompts]], default=repr)
        self.basis = {
            "metric": self.metric,
            "minimize": self.minimize,
            "evaluation": hashlib.sha256(measured.encode()).hexdigest()[:16],
        }

    def consider(
        self, step: int, metrics: Metrics, policy: LanguageModel, source: ModelSource, world: World
    ) -> bool:
        """Keeps the policy if no earlier evaluation was as good. Every process must call this."""
        if self.metric not in metrics:
            known = [f"eval/{name}" for name in figure_names(metrics)]
            raise RunError(
                f"eval.keep_best: there is no {self.metric}. {suggest(self.metric, known, 'Figures')}"
            )
        value = metrics[self.metric]
        if value is None or not world.from_main(world.is_main and self._is_best(step, value)):
            return False
        record = json.dumps({"step": step, "value": value, **self.basis}, indent=2)
        write_model(policy, source, self.path, world, notes={BEST_RECORD: record})
        return True

    def _is_best(self, step: int, value: float) -> bool:
        kept = read_record(self.path / BEST_RECORD)
        if not kept.items() >= self.basis.items():
            if kept:
                log.warning(
                    f"Warning: the evaluation has changed, so {self.path} is chosen anew from step {step} on."
                )
            return True
        if (step, value) == (kept["step"], kept["value"]):  # a resumed run has come here again
            return True
        return value < kept["value"] if self.minimize else value > kept["value"]


def _without_plumbing(value: Any) -> Any:
    """A judge is the same at another address, with another key or with more patience."""
    if not isinstance(value, dict):
        return value
    return {str(key): _without_plumbing(item) for key, item in value.items() if not PLUMBING.search(str(key))}


def _check_metric(
    metric: str, prompts: Sequence[Prompt], judges: Mapping[str, BatchJudge], samples: int
) -> None:
    """A judge of the user's own tells its rewards' names only when it judges."""
    plain = re.sub(r"_(low|high)$", "", metric.replace("eval/change/", "eval/", 1))
    kinds = ["rewards", *(f"pass@{k}" for k in pass_sizes(samples))]
    names = list(MEASURES)
    for prefix, judge in judges.items():
        rewards = getattr(judge, "reward_names", None)
        if rewards is None:
            rewards = (
                [re.sub(r"^.*?/(rewards|pass@\d+)/", "", plain)]
                if re.search(r"/(rewards|pass@)", plain)
                else []
            )
        names += [f"{prefix}win_rate", f"{prefix}abstain_rate"]
        names += [f"{prefix}{kind}/{reward}" for kind in kinds for reward in rewards]
    parts = ["", *dict.fromkeys(f"{prompt.part}/" for prompt in prompts if prompt.part)]
    known = [f"eval/{part}{name}" for part in parts for name in names]
    if plain not in known and metric not in known:
        raise InputError(
            f"eval.keep_best: an evaluation has no {metric}. {suggest(metric, known, 'Figures')}"
        )
