"""Calls one reward function in TRL's convention, and checks what it returns."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtune_judges.components import build, locate
from torchtune_judges.errors import InputError, RunError, suggest
from torchtune_judges.records import Completion, Prompt
from torchtune_judges.rewards.arguments import check_number

Sample = tuple[Prompt, Completion]
# Keywords that are no column. The last two exist in TRL's trainers, and are accepted for its functions' sake.
KEYWORDS = (
    "prompts",
    "rendered_prompts",
    "completions",
    "completion_ids",
    "log_extra",
    "log_metric",
    "trainer_state",
)


@dataclass(frozen=True)
class Reward:
    name: str
    fn: Callable[..., Any]
    weight: float

    @classmethod
    def from_config(cls, name: str, spec: Any) -> "Reward":
        """From `{fn: ..., weight: ...}` or a bare `fn`: a function, its dotted path, or a factory's block."""
        key = f"rewards.{name}"
        if not isinstance(spec, Mapping) or "_component_" in spec:
            spec = {"fn": spec}
        if unknown := [item for item in spec if item not in ("fn", "weight")]:
            raise InputError(f"{key}.{unknown[0]}: unknown key. {suggest(unknown[0], ['fn', 'weight'])}")
        fn, weight = spec.get("fn"), spec.get("weight", 1.0)
        check_number(f"{key}.weight", weight)
        if isinstance(fn, Mapping):
            fn = build(fn, f"{key}.fn")
        elif not callable(fn):
            fn = locate(fn, f"{key}.fn")
        if not callable(fn):
            raise InputError(f"{key}.fn: its _component_ must return a function, but returned {fn!r}.")
        reward = cls(name, fn, weight)
        if inspect.isclass(fn) or not any(
            p.name in KEYWORDS or p.kind is p.VAR_KEYWORD for p in reward.parameters
        ):
            raise InputError(
                f"{key}.fn: takes none of {', '.join(KEYWORDS[:4])}. "
                "If it makes a reward function, write fn: {_component_: its.path, ...}."
            )
        return reward

    @property
    def parameters(self) -> list[inspect.Parameter]:
        fn = self.fn.forward if hasattr(self.fn, "forward") else self.fn  # a torch module hides its own
        return list(inspect.signature(fn).parameters.values())

    @property
    def required(self) -> list[str]:
        named = (p for p in self.parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [p.name for p in named if p.default is p.empty]

    def score(self, samples: Sequence[Sample]) -> tuple[list[float | None], dict[str, list[Any]]]:
        """A value per sample, and the columns that the function logged."""
        self._check_inputs(samples)
        extra: dict[str, list[Any]] = {}
        try:
            values = self._call(samples, extra)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise RunError(
                f'Reward "{self.name}" failed on {self._culprit(samples)}: {type(error).__name__}: {error} '
                f"({place.filename}, line {place.lineno})"
            ) from error
        for label, column in [("returned", values), *((f'logged as "{n}"', c) for n, c in extra.items())]:
            if not isinstance(column, list | tuple) or len(column) != len(samples):
                got = f"{len(column)} values" if isinstance(column, list | tuple) else repr(column)[:80]
                raise InputError(
                    f'Reward "{self.name}" {label} {got} for {len(samples)} completions, from '
                    f"{samples[0][0].origin} on. It must give a list with one value per completion."
                )
        return [
            self._number(value, prompt) for value, (prompt, _) in zip(values, samples, strict=True)
        ], extra

    def _check_inputs(self, samples: Sequence[Sample]) -> None:
        for name in self.required:
            for prompt, completion in samples:
                if name == "completion_ids" and completion.text and not completion.token_ids:
                    raise InputError(
                        f'Reward "{self.name}" counts tokens. Pass completion_ids, a list per candidate.'
                    )
                if name not in KEYWORDS and name not in prompt.columns:
                    raise InputError(
                        f'{prompt.origin}: no column "{name}", which reward "{self.name}" needs.'
                    )

    def _call(self, samples: Sequence[Sample], extra: dict[str, list[Any]]) -> Any:
        columns = dict.fromkeys(name for prompt, _ in samples for name in prompt.columns)
        kwargs: dict[str, Any] = {
            name: [prompt.columns.get(name) for prompt, _ in samples] for name in columns
        }
        kwargs |= {
            "prompts": [prompt.content for prompt, _ in samples],
            "rendered_prompts": [prompt.rendered for prompt, _ in samples],
            "completions": [[{"role": "assistant", "content": completion.text}] for _, completion in samples],
        }
        # Copies, so that a function that edits its input cannot change what is trained on.
        kwargs = {name: list(map(copy.deepcopy, values)) for name, values in kwargs.items()}
        kwargs |= {
            "completion_ids": [list(completion.token_ids) for _, completion in samples],
            "log_extra": lambda name, values: extra.update({name: _as_list(values)}),
            "log_metric": lambda name, value: extra.update({name: [value] * len(samples)}),
            "trainer_state": None,
        }
        if not any(p.kind is p.VAR_KEYWORD for p in self.parameters):
            kwargs = {p.name: kwargs[p.name] for p in self.parameters if p.name in kwargs}
        values = self.fn(**kwargs)
        return _as_list(asyncio.run(values) if inspect.iscoroutine(values) else values)

    def _culprit(self, samples: Sequence[Sample]) -> str:
        """The first row that fails on its own."""
        for prompt in {id(prompt): prompt for prompt, _ in samples}.values():
            try:
                self._call([sample for sample in samples if sample[0] is prompt], {})
            except Exception:
                return prompt.origin
        return f"the batch from {samples[0][0].origin} on"

    def _number(self, value: Any, prompt: Prompt) -> float | None:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise InputError(
                f'Reward "{self.name}" returned {value!r} for {prompt.origin}. '
                "It must give a finite number, or None for a completion that it cannot score."
            )
        return None if value is None else float(value)


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
