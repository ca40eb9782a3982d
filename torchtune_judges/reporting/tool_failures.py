"""Notices a tool whose calls all fail, as they do with a wrong key or a dead service."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torchtune_judges.environments.tool_results import ERROR_START, MODELS_OWN_MISTAKES
from torchtune_judges.judges import Judgement
from torchtune_judges.records import Message

LEAST_CALLS = 4  # fewer may all fail by the model's own mistakes
ANY_TOOL = ""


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
            if not message["content"].startswith(MODELS_OWN_MISTAKES):
                results[message["name"]].append(message["content"])
        for name, texts in results.items():
            if all(text.startswith(ERROR_START) for text in texts):
                self._errors[name].update(text[:300] for text in texts)
            else:
                self._errors.pop(name, None)

    def standing(self) -> list[str]:
        return list(map(self._warning, self._failing()))

    def _failing(self) -> list[str]:
        names = [name for name, errors in self._errors.items() if errors.total() >= LEAST_CALLS]
        return [name for name in names if name != ANY_TOOL] or names

    def _warning(self, name: str) -> str:
        errors = self._errors[name]
        [(error, count)] = errors.most_common(1)
        calls = f"calls of the tool {name}" if name else "tool calls"
        return f"The last {errors.total()} {calls} all failed. The commonest error, {count} times: {error}"
