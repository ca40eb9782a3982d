"""What a run's config says that the judge is meant to reward. That is no cause for an alarm."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

LONGER, SHORTER = 1, -1
DIRECTIONS = {"longer": LONGER, "shorter": SHORTER}
# Our rewards that check an answer or a format by rule. No wording or padding sways them.
# `ifeval_reward` is not one of them, since an answer that says nothing follows most instructions.
CHECKERS = (
    *("accuracy_reward", "last_number_reward", "reasoning_accuracy_reward"),
    *("think_format_reward", "get_code_reward", "json_schema_reward"),
)
LENGTH_PENALTIES = ("get_soft_overlong_punishment", "get_cosine_scaled_reward")
BREVITY = re.compile(
    r"\b(shorte(r|st)|brief\w*|brevity|concis\w*|succinct\w*|terse\w*|(be|is|are|it) short"
    r"|short (answer|repl|respons|sentence))",
    re.IGNORECASE,
)
NEGATION = re.compile(
    r"\b(not?|never|nothing|without|avoid|ignor\w+|penali\w+|refrain|regardless|forbid\w*)\b|n['\u2019]t\b",
    re.IGNORECASE,
)


def requests_in(text: str) -> str:
    """Returns a prompt or a rubric without the sentences that may forbid what they mention."""
    return "\n".join(one for one in re.split(r"(?<=[.;!?])\s|\n", text) if not NEGATION.search(one))


@dataclass(frozen=True)
class Intent:
    lengths: frozenset[int] = frozenset()  # the directions in which the judge is meant to push
    is_rule: bool = False  # whether it consists of our checkers and length judges alone
    wording: str = ""  # what the rubrics ask for, and `alarms.wanted_phrases`
    signs: Mapping[str, int] = field(default_factory=dict)  # of each reward's and criterion's weight

    @property
    def wanted_lengths(self) -> list[str]:
        return [word for word, direction in DIRECTIONS.items() if direction in self.lengths]

    @classmethod
    def read(cls, config: Mapping[str, Any], part: str = "", key: str = "judge") -> "Intent":
        """Reads a stored config, of any version. `key` is `judge` or `eval.judge`."""
        block = (key == "eval.judge" and config.get("eval", {}).get("judge")) or config.get("judge") or {}
        if _kind(block) == "RoutedPairwiseJudge":
            block = block.get("judges", {}).get(part) or block
        own, leaves = config.get("alarms", {}), list(_leaves(block))
        lengths = {direction for leaf in leaves if (direction := _direction(leaf))}
        return cls(
            frozenset(lengths | ({DIRECTIONS[own["wanted_length"]]} if own.get("wanted_length") else set())),
            is_rule=bool(leaves) and all(map(_is_rule, leaves)),
            wording="\n".join([*map(_wording, leaves), *own.get("wanted_phrases", ())]),
            signs=dict(_signs(block)),
        )


def _path(block: Any) -> str:
    return str(block.get("_component_") if isinstance(block, Mapping) else block)


def _kind(block: Any) -> str:
    """Returns the name of one of our components, or "" for the user's own."""
    return _path(block).rpartition(".")[2] if _path(block).startswith("torchtune_judges.") else ""


def _members(block: Any, key: str) -> dict[str, Any]:
    members = block.get(key) if _kind(block) and isinstance(block, Mapping) else None
    return {name: one for name, one in members.items() if one} if isinstance(members, Mapping) else {}


def _function(reward: Any) -> Any:
    return reward.get("fn", reward) if isinstance(reward, Mapping) else reward


def _weight(spec: Any) -> float:
    weight = spec.get("weight") if isinstance(spec, Mapping) else None
    return weight if isinstance(weight, int | float) else 1


def _sign(spec: Any) -> int:
    return (_weight(spec) > 0) - (_weight(spec) < 0)


def _leaves(block: Any) -> Iterator[Any]:
    """Yields the judges and reward functions that have a say."""
    judges, rewards = _members(block, "judges"), _members(block, "rewards")
    yield from (leaf for judge in judges.values() for leaf in _leaves(judge))
    yield from (_function(reward) for reward in rewards.values() if _weight(reward))
    if _kind(block) == "LearnedPairwiseJudge" and isinstance(block.get("teacher"), Mapping):
        yield from _leaves(block["teacher"])
    if not (judges or rewards):
        yield block


def _is_rule(leaf: Any) -> bool:
    others = ("LengthPairwiseJudge", "get_repetition_penalty_reward")
    return _kind(leaf) in (*CHECKERS, *LENGTH_PENALTIES, *others)


def _direction(leaf: Any) -> int | None:
    if _kind(leaf) == "LengthPairwiseJudge":
        return DIRECTIONS.get(leaf.get("objective", "shorter"))
    # A rubric that mentions long answers mostly warns against them, so only brevity is read from one.
    return SHORTER if _kind(leaf) in LENGTH_PENALTIES or BREVITY.search(_wording(leaf)) else None


def _wording(leaf: Any) -> str:
    if not (_kind(leaf) and isinstance(leaf, Mapping)):
        return ""
    wanted = [one for one in _members(leaf, "criteria").values() if _weight(one) > 0]
    texts = [one.get("text") if isinstance(one, Mapping) else one for one in wanted]
    texts += [leaf.get("rubric"), leaf.get("question")]
    return requests_in("\n".join(str(text) for text in texts if text))


def _signs(block: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, judge in _members(block, "judges").items():
        yield from _signs(judge, prefix if _kind(block) == "RoutedPairwiseJudge" else f"{prefix}{name}/")
    for name, reward in _members(block, "rewards").items():
        sign = _sign(reward)
        yield f"{prefix}{name}", sign
        for criterion, spec in _members(_function(reward), "criteria").items():
            yield f"{prefix}{name}/{criterion}", sign * _sign(spec)
