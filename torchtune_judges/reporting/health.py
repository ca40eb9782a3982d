"""Warnings about a run's health: too many ties, collapsing entropy or length, or failing tools."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from torchtune_judges.environments.tools import ERROR_START, MODEL_ERRORS
from torchtune_judges.evaluation.metrics import mean
from torchtune_judges.judges import Judgement
from torchtune_judges.records import Message
from torchtune_judges.storage.run_folder import Line

WINDOW = 5
MOSTLY = 0.9

COLLAPSED = 0.1  # as a share of the entropy in the run's first steps

LEAST_CALLS = 4  # fewer calls may all fail through the model's own mistakes
ANY_TOOL = ""


def judged_steps(steps: Sequence[Line]) -> list[Line]:
    return [line for line in steps if line.get("tie_rate") is not None]


def tie_advice(steps: Sequence[Line]) -> str | None:
    """Returns a warning if almost no prompt of the last few steps gave a pair."""
    recent = judged_steps(steps)[-WINDOW:]
    if len(recent) < WINDOW:
        return None
    rate = mean_rates(recent)
    share = rate["tie"] + rate["abstain"]
    if share < MOSTLY:
        return None
    first, last = recent[0]["step"], recent[-1]["step"]
    return f"In steps {first} to {last}, {share:.0%} of prompts tied or abstained. {likely_cause(rate)}"


def why_untrained(steps: Sequence[Line]) -> str | None:
    """Explains why no step made an update. Returns None if one did."""
    if any(line.get(key) is not None for line in steps for key in ("loss", "replay/loss")):
        return None
    if any("dropped_rows" in line for line in steps):
        return "Every row was skipped."
    if not (judged := judged_steps(steps)):
        return "No prompt was judged: see the metric dropped_prompts."
    rate = mean_rates(judged)
    shares = f"Of the prompts, {rate['tie']:.0%} tied and {rate['abstain']:.0%} got no verdict."
    return f"{shares} {likely_cause(rate)}"


def judge_never_answered(steps: Sequence[Line]) -> bool:
    """Whether the judge abstained on every prompt, except those whose identical texts tie without it."""
    judged = judged_steps(steps)
    no_verdicts = all(not line["num_pairs"] and line["tie_rate"] <= line["identical_rate"] for line in judged)
    return no_verdicts and any(line["abstain_rate"] for line in judged)


def mean_rates(steps: Sequence[Line]) -> dict[str, float]:
    return {
        key: fmean(line[f"{key}_rate"] for line in steps)
        for key in ("tie", "abstain", "identical", "truncated")
    }


def likely_cause(rate: dict[str, float]) -> str:
    if rate["abstain"] > 0.5:
        return (
            "The judge mostly abstains. The pair log shows why: in an LLM's `reply`, a rubric's `failure`, "
            "or a reward of null."
        )
    if rate["identical"] > 0.5:
        return "The samples are mostly identical: raise sampling.temperature, or lower optimizer.lr."
    if rate["truncated"] > 0.5:
        return (
            "Most completions are cut off: raise sampling.max_new_tokens or an environment's limits, or set "
            "prefer_finished=true."
        )
    return (
        "If both samples are mostly wrong, try easier prompts, dataset.examples or a format "
        "reward. If both are mostly right, try harder prompts."
    )


def entropy_advice(steps: Sequence[Line]) -> str | None:
    """Returns a warning if entropy has collapsed between the first and the last few of these steps."""
    first, last = (mean(line.get("entropy") for line in part) for part in (steps[:WINDOW], steps[-WINDOW:]))
    if len(steps) < 2 * WINDOW or not first or last is None or last > COLLAPSED * first:
        return None
    return (
        f"Entropy has collapsed, from {first:.2g} to {last:.2g} nats a token, so the policy tries little "
        "that is new. Unless the task is learned, lower optimizer.lr, or raise loss.beta or the temperature."
    )


class ToolFailures:
    """Counts each tool's errors since the last step in which it worked."""

    def __init__(self) -> None:
        self._errors: dict[str, Counter[str]] = defaultdict(Counter)

    def watch(self, judgements: Sequence[Judgement]) -> list[str]:
        """Takes a step's judgements, and returns the warnings that are new."""
        before = self._failing()
        completions = (one for judgement in judgements for one in judgement.rollout.completions)
        self.add(message for one in completions if one.episode for message in one.episode.messages)
        return [self._warning(name) for name in self._failing() if name not in before]

    def add(self, messages: Iterable[Message]) -> None:
        results: dict[str, list[str]] = defaultdict(list)
        for message in (message for message in messages if message["role"] == "tool"):
            results[ANY_TOOL].append(message["content"])
            if not message["content"].startswith(MODEL_ERRORS):
                results[message["name"]].append(message["content"])
        for name, texts in results.items():
            if all(text.startswith(ERROR_START) for text in texts):
                self._errors[name].update(text[:300] for text in texts)
            else:
                self._errors.pop(name, None)

    def active_warnings(self) -> list[str]:
        return list(map(self._warning, self._failing()))

    def _failing(self) -> list[str]:
        names = [name for name, errors in self._errors.items() if errors.total() >= LEAST_CALLS]
        return [name for name in names if name != ANY_TOOL] or names

    def _warning(self, name: str) -> str:
        errors = self._errors[name]
        [(error, count)] = errors.most_common(1)
        calls = f"calls of the tool {name}" if name else "tool calls"
        return f"The last {errors.total()} {calls} all failed. The commonest error, {count} times: {error}"


def find_warnings(steps: Sequence[Line]) -> list[str]:
    checks = (_collapsing_length, entropy_advice, _identical_samples, tie_advice)
    found = (check(steps) for check in checks)
    warnings = [warning for warning in found if warning]
    for part in part_names(steps):
        own = [
            {
                key.removeprefix(f"{part}/"): line[key]
                for key in line
                if key == "step" or key.startswith(f"{part}/")
            }
            for line in steps
        ]
        if advice := tie_advice([line for line in own if "num_prompts" in line]):
            warnings.append(f"{part}: {advice}")
    return warnings


def part_names(steps: Sequence[Line]) -> list[str]:
    """Returns the names of the parts of the run's dataset mixture."""
    return sorted({key.split("/")[0] for line in steps for key in line if key.endswith("/num_prompts")})


def _collapsing_length(steps: Sequence[Line]) -> str | None:
    window = max(1, min(WINDOW, len(steps) // 2))
    first, last = (
        mean(line.get("completion_tokens") for line in part) for part in (steps[:window], steps[-window:])
    )
    if first is None or last is None or last > first / 4:
        return None
    return (
        f"Length is collapsing: completions fell from {first:.0f} to {last:.0f} tokens. Read the last pairs. "
        "If they are degenerate, lower optimizer.lr or raise loss.beta, and export an earlier checkpoint."
    )


def _identical_samples(steps: Sequence[Line]) -> str | None:
    rate = mean(line.get("identical_rate") for line in steps[-WINDOW:])
    if rate is None or rate < 0.5:
        return None
    return (
        f"Samples have become identical: in the last steps, {rate:.0%} of prompts got the same text twice, "
        "which teaches nothing. Unless the task is learned, raise sampling.temperature or lower optimizer.lr."
    )
