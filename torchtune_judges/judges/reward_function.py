"""Calls one reward function in TRL's convention, and checks what it returns."""

import copy
import inspect
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchtune_judges.chat.transcript import without_reasoning
from torchtune_judges.columns import RequiredColumns
from torchtune_judges.concurrency.event_loop import await_if_needed
from torchtune_judges.config.components import Number, build, check_value, locate, required_keywords
from torchtune_judges.errors import InputError, RunError, excerpt, suggest
from torchtune_judges.records import LARGEST_REWARD, Completion, Message, Prompt, as_reward

log = logging.getLogger(__name__)

Sample = tuple[Prompt, Completion]
SPEC_KEYS = ("fn", "weight", "format")
# Keywords that are not columns. The last two come from TRL's trainers, and are passed for compatibility.
KEYWORDS = (
    "prompts",
    "rendered_prompts",
    "completions",
    "completion_ids",
    "completion_answers",
    "environments",
    "log_extra",
    "log_metric",
    "trainer_state",
)

HINT = (
    "It seems to take each completion for text, but gets a list with one message. Set `format: trl` beside "
    'its fn to get text where the prompt is text, as in TRL, or read completion[0]["content"].'
)


class Scores(NamedTuple):
    """What a reward gave and logged. Each list has an entry per sample."""

    values: list[float | None]
    criteria: dict[str, list[float | None]]
    extra: dict[str, list[Any]]


@dataclass(frozen=True)
class Reward:
    name: str
    fn: Callable[..., Any]
    weight: float
    format: str = "messages"  # or "trl", in which a text prompt's completions are text
    _hinted: list[bool] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def from_config(cls, name: str, spec: Any) -> "Reward":
        """Builds one from `{fn: ..., weight: ...}` or a bare `fn`: a function, dotted path or block."""
        key = f"rewards.{name}"
        if not isinstance(spec, Mapping) or "_component_" in spec:
            spec = {"fn": spec}
        if unknown := [item for item in spec if item not in SPEC_KEYS]:
            raise InputError(f"{key}.{unknown[0]}: unknown key. {suggest(unknown[0], SPEC_KEYS)}")
        if (form := spec.get("format", "messages")) not in ("messages", "trl"):
            raise InputError(f"{key}.format: expected messages or trl, got {form!r}.")
        fn, weight = spec.get("fn"), spec.get("weight", 1.0)
        check_value(f"{key}.weight", weight, Number)
        if abs(weight) > LARGEST_REWARD:
            raise InputError(f"{key}.weight: must be within ±{LARGEST_REWARD:g}, got {weight}.")
        if isinstance(fn, Mapping):
            fn = build(fn, f"{key}.fn")
        elif not callable(fn):
            fn = locate(fn, f"{key}.fn")
        if not callable(fn):
            raise InputError(f"{key}.fn: its _component_ must return a function, but returned {fn!r}.")
        reward = cls(name, fn, weight, form)
        if inspect.isclass(fn) or not any(
            p.name in KEYWORDS or p.kind is p.VAR_KEYWORD for p in reward.parameters
        ):
            raise InputError(
                f"{key}.fn: takes none of {', '.join(KEYWORDS[:4])}. "
                "If it makes a reward function, write fn: {_component_: its.path, ...}."
            )
        return reward

    @property
    def _declared(self) -> Callable[..., Any]:
        """The function whose signature names the arguments. A torch module hides its own."""
        return getattr(self.fn, "forward", self.fn)

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self._declared).parameters.values())

    @property
    def required(self) -> list[str]:
        return required_keywords(self._declared)

    @property
    def required_columns(self) -> RequiredColumns:
        """Its parameters without a default, and any columns that it declares."""
        named = {column: f'reward "{self.name}"' for column in self.required if column not in KEYWORDS}
        return RequiredColumns.of_all([named, getattr(self.fn, "required_columns", {})])

    @property
    def metric_names(self) -> list[str]:
        return [self.name, *(f"{self.name}/{one}" for one in getattr(self.fn, "criterion_names", ()))]

    def score(self, samples: Sequence[Sample]) -> Scores:
        self._check_inputs(samples)
        extra: dict[str, list[Any]] = {}
        criteria: dict[str, list[Any]] = {}
        completions = self._completions(samples)
        lists = [completion for completion in completions if isinstance(completion, MessageList)]
        try:
            values = self._call(samples, completions, extra, criteria)
        except Exception as error:
            if isinstance(error, RunError | CancelledError):  # such as a spent budget, which no row caused
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            wants_text = (
                lists and isinstance(error, TypeError | AttributeError) and "MessageList" in str(error)
            )
            raise RunError(
                f'Reward "{self.name}" failed on {self._culprit(samples)}: {type(error).__name__}: {error} '
                f"({place.filename}, line {place.lineno}){f'. {HINT}' if wants_text else ''}"
            ) from error
        if any(completion.is_mistaken_for_text for completion in lists) and not self._hinted:
            self._hinted.append(True)
            log.warning(f'Warning: reward "{self.name}" may always give the same value. {HINT}')
        for label, column in [("returned", values), *((f'logged as "{n}"', c) for n, c in extra.items())]:
            if not isinstance(column, list | tuple) or len(column) != len(samples):
                got = f"{len(column)} values" if isinstance(column, list | tuple) else excerpt(column)
                raise InputError(
                    f'Reward "{self.name}" {label} {got} for {len(samples)} completions, from '
                    f"{samples[0][0].origin} on. It must give a list with one value per completion."
                )
        numbers = [self._number(value, prompt) for value, (prompt, _) in zip(values, samples, strict=True)]
        return Scores(numbers, criteria, extra)

    def _check_inputs(self, samples: Sequence[Sample]) -> None:
        for name in self.required:
            for prompt, completion in samples:
                if name == "completion_ids" and completion.text and not completion.token_ids:
                    raise InputError(
                        f'Reward "{self.name}" counts tokens. Pass completion_ids, a list per candidate.'
                    )
                if name == "environments" and completion.episode is None and name not in prompt.columns:
                    raise InputError(f'Reward "{self.name}" takes environments. Set environment.factory.')
                if name not in KEYWORDS and name not in prompt.columns:
                    raise InputError(
                        f'{prompt.origin}: no column "{name}", which reward "{self.name}" needs.'
                    )

    def _completions(self, samples: Sequence[Sample]) -> list[Any]:
        return [self._completion(*sample) for sample in samples]

    def _completion(self, prompt: Prompt, completion: Completion) -> Any:
        if completion.episode is not None:
            return copy.deepcopy(completion.episode.messages)
        if self.format == "trl" and isinstance(prompt.content, str):
            return completion.text
        return MessageList([{"role": "assistant", "content": completion.text}])

    def _call(
        self,
        samples: Sequence[Sample],
        completions: list[Any],
        extra: dict[str, Any],
        criteria: dict[str, Any],
    ) -> Any:
        columns = dict.fromkeys(name for prompt, _ in samples for name in prompt.columns)
        kwargs: dict[str, Any] = {
            name: [prompt.columns.get(name) for prompt, _ in samples] for name in columns
        }
        kwargs |= {
            "prompts": [_with_observation(*sample) for sample in samples],
            "rendered_prompts": [prompt.rendered for prompt, _ in samples],
        }
        # Copies, so that a function that edits its input cannot change what is trained on.
        kwargs = {name: list(map(copy.deepcopy, values)) for name, values in kwargs.items()}
        kwargs |= {
            "completions": list(completions),
            "completion_ids": [list(completion.token_ids) for _, completion in samples],
            "completion_answers": [_last_answer(completion) for _, completion in samples],
            "log_extra": lambda name, values: extra.update({name: _as_list(values)}),
            "log_metric": lambda name, value: extra.update({name: [value] * len(samples)}),
            "trainer_state": samples[0][0].trainer_state,
        }
        if any(p.name == "log_criterion" for p in self.parameters):
            kwargs["log_criterion"] = criteria.__setitem__
        if any(completion.episode for _, completion in samples):
            kwargs["environments"] = [c.episode and c.episode.environment for _, c in samples]
        if not any(p.kind is p.VAR_KEYWORD for p in self.parameters):
            kwargs = {p.name: kwargs[p.name] for p in self.parameters if p.name in kwargs}
        return _as_list(await_if_needed(self.fn(**kwargs), loop_name="rewards"))

    def _culprit(self, samples: Sequence[Sample]) -> str:
        """Returns the origin of the first row that fails on its own."""
        for prompt in {id(prompt): prompt for prompt, _ in samples}.values():
            own = [sample for sample in samples if sample[0] is prompt]
            try:
                self._call(own, self._completions(own), {}, {})
            except Exception:
                return prompt.origin
        return f"the batch from {samples[0][0].origin} on"

    def _number(self, value: Any, prompt: Prompt) -> float | None:
        try:
            return None if self.format == "trl" and _is_nan(value) else as_reward(value)
        except ValueError as error:
            raise InputError(
                f'Reward "{self.name}" returned {excerpt(value)} for {prompt.origin}. {error}'
            ) from None


def _with_observation(prompt: Prompt, completion: Completion) -> str | list[Message]:
    if completion.episode is None or not (observation := completion.episode.observation):
        return prompt.content
    if isinstance(prompt.content, str):
        return prompt.content + observation
    return [
        *prompt.content[:-1],
        prompt.content[-1] | {"content": prompt.content[-1]["content"] + observation},
    ]


def _last_answer(completion: Completion) -> str:
    if completion.episode is None:
        return completion.answer
    return without_reasoning(completion.episode.messages[-1:])[0]["content"]


def _is_nan(value: Any) -> bool:
    """TRL reads NaN as None, and its reward functions use either."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isnan(value)
    return False


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


class MessageList(list[Any]):
    """A list that detects being used as text: `"+" in completion` and `len(completion)` raise no error."""

    was_opened = False
    was_used_as_text = False

    @property
    def is_mistaken_for_text(self) -> bool:
        return self.was_used_as_text and not self.was_opened

    def __getitem__(self, index: Any) -> Any:
        self.was_opened = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.was_opened = True
        return super().__iter__()

    def __len__(self) -> int:
        self.was_used_as_text = True
        return super().__len__()

    def __contains__(self, item: Any) -> bool:
        self.was_used_as_text |= isinstance(item, str)
        return super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        self.was_used_as_text |= isinstance(other, str)
        return super().__eq__(other)

    def count(self, item: Any) -> int:
        self.was_used_as_text |= isinstance(item, str)
        return super().count(item)
