"""Runs one episode, from its prompt to its `Completion`. A sampler supplies the model's turns."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torchtune_judges.chat.reasoning import open_thought
from torchtune_judges.chat.transcript import transcript, without_reasoning
from torchtune_judges.concurrency.event_loop import await_if_needed
from torchtune_judges.config.parts import ByPart
from torchtune_judges.environments.calls import ONE_AT_A_TIME, UNNAMED, Call, CallReader
from torchtune_judges.environments.round_trip import SCHEMA, choose_reader
from torchtune_judges.environments.spec import COLUMN, EnvironmentSpec, closes, methods_of
from torchtune_judges.environments.threads import CallThread, accepted_kwargs, in_thread
from torchtune_judges.environments.tools import as_text, run_calls, sanitize_for_model
from torchtune_judges.environments.turns import TurnTokens, TurnWriter
from torchtune_judges.errors import BudgetSpent, InputError, RequestRefused, RunError, excerpt
from torchtune_judges.models import ChatTokenizer, ModelSource
from torchtune_judges.models.tokenizer import QUESTION, HuggingFaceTokenizer
from torchtune_judges.records import Completion, Episode, FinishReason, Message, Prompt, as_reward

CLOSING_SECONDS = 2.0


class EpisodeSetup:
    """What a run's episodes share. The constructor refuses a model whose chat template cannot run them."""

    def __init__(self, spec: EnvironmentSpec, tokenizer: ChatTokenizer, context: int) -> None:
        if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.inner.chat_template is None:
            raise InputError("environment: needs a model with a chat template, named by `pretrained`.")
        self.spec = spec
        self.context = context
        # A fast tokenizer serves one thread at a time, and the main thread goes on reading prompts.
        self.tokenizer, self.lock = copy.deepcopy(tokenizer), threading.Lock()
        self.writer = TurnWriter(self.tokenizer)
        self.reader: CallReader | None = None
        self.takes_parallel_calls = False
        try:
            if spec.user is not None:
                self.writer.user(QUESTION, {})
            if spec.has_tools:
                self._prepare_for_tools()
        except InputError as error:
            raise InputError(f"environment: {error}.") from None

    def _prepare_for_tools(self) -> None:
        try:
            if not self.writer.shows_results(1, {"tools": [SCHEMA]}):
                raise InputError("the model's chat template leaves tool results out")
        except InputError as error:
            raise InputError(f"{error}. Choose a model that supports tools") from None
        self.reader = choose_reader(self.writer)
        with suppress(InputError):  # Llama 3's refuses a second call
            self.takes_parallel_calls = self.writer.shows_results(2, {"tools": [SCHEMA]})

    def with_context(self, context: int) -> "EpisodeSetup":
        """Returns a copy for a sampler that takes fewer tokens than the model does."""
        limited = copy.copy(self)
        limited.context = context
        return limited


def episode_setups(environments: ByPart[EnvironmentSpec], source: ModelSource) -> ByPart[EpisodeSetup]:
    return environments.map(lambda spec: EpisodeSetup(spec, source.tokenizer, source.arch.max_length))


class SingleTurn:
    """Takes the place of an `EpisodeRunner` for a prompt without an environment, among prompts with one."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt, self.token_ids = prompt, list(prompt.token_ids)
        self.completion: Completion | None = None

    def open(self) -> None:
        """Has nothing to open."""

    def answer(self, turn: Completion) -> None:
        self.completion = turn

    def abandon(self) -> None:
        """Has nothing to close."""


class EpisodeRunner:
    """Runs one episode. `open` and `answer` run user code, so call them from the episode's own thread."""

    def __init__(self, shared: EpisodeSetup, prompt: Prompt, max_new_tokens: int) -> None:
        self.shared, self.spec, self.prompt = shared, shared.spec, prompt
        self.max_new_tokens = max_new_tokens
        self.token_ids = list(prompt.token_ids)  # all so far. After `open`, they only grow.
        self.completion: Completion | None = None  # once it is over
        self.environment: Any = None
        self.methods: dict[str, Callable[..., Any]] = {}
        self._record = Episode()
        self._opening, self._last_text = prompt.messages, prompt.rendered
        self._turns: list[Completion] = []
        self._room = min(
            self.spec.cfg.max_added_tokens, shared.context - len(self.token_ids) - max_new_tokens
        )
        self._is_open = self._is_abandoned = False
        self._while_opening = threading.Lock()
        self._thread = CallThread(self.spec.cfg.timeout_seconds)

    @property
    def num_sampled(self) -> int:
        return sum(len(turn.token_ids) for turn in self._turns)

    def open(self) -> None:
        """Makes the environment. What its `reset` returns is added to the last user message."""
        if (factory := self.spec.factory(self.prompt.columns)) is None:
            return
        row = {**self.prompt.columns, "prompt": self.prompt.content}
        row = {key: value for key, value in row.items() if key != COLUMN or None in self.spec.factories}
        with self._while_opening, self._reporting_errors_as("environment.factory"):
            if self._is_abandoned:
                return
            self.environment, self._is_open = self._thread.call("the factory", factory.make), True
            self.methods, reset = methods_of(self.environment), self.environment.reset
            observation = self._thread.call(
                "reset", partial(reset, **copy.deepcopy(accepted_kwargs(reset, row)))
            )
            if getattr(observation, "ndim", 0):
                raise TypeError(
                    f"reset must return text or None, and returned an array: {excerpt(observation)}"
                )
        if observation:
            self._observe(sanitize_for_model(as_text(observation)))

    def _observe(self, observation: str) -> None:
        tokenizer, (*earlier, last) = self.shared.tokenizer, self.prompt.messages
        self._opening = [*earlier, last | {"content": last["content"] + observation}]
        guarded = last | {"content": last["content"] + tokenizer.without_control_tokens(observation)}
        with self.shared.lock:
            ids, self._last_text = tokenizer.encode_chat([*earlier, guarded], self.prompt.template_options)
        if (added := len(ids) - len(self.token_ids)) > self._room:
            raise RunError(
                f"{self.prompt.origin}: reset returned {added} tokens, where there is room for {self._room}. "
                "Raise environment.max_added_tokens, or lower sampling.max_new_tokens."
            )
        self._room -= max(0, added)
        self.token_ids, self._record = list(ids), Episode(observation=observation, prompt_ids=ids)

    def answer(self, turn: Completion) -> None:
        """Takes the model's turn, and either appends the reply to `token_ids` or ends the episode."""
        self._turns.append(turn)
        self.token_ids += turn.token_ids
        message, calls = self._read(turn)
        self._record.messages.append(message)
        reason = (
            "length" if turn.finish_reason == "length" else self._run(calls) if calls else self._ask_user()
        )
        if reason is not None:
            self._end(reason)

    def _read(self, turn: Completion) -> tuple[Message, list[Call]]:
        # With the marker that the template opened, the message alone shows where its reasoning is.
        plain = {"role": "assistant", "content": open_thought(self._last_text) + turn.text}
        reader = self.shared.reader
        schemas = self.spec.schemas(self.prompt.columns)
        if reader is None or not schemas or turn.finish_reason == "length":
            return plain, []
        ids = turn.token_ids[:-1] if self._has_ended(turn) else turn.token_ids
        with self.shared.lock:
            written = self.shared.tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False)
            message, calls = reader.read(written, self._last_text, schemas)
        if len(calls) > 1 and not self.shared.takes_parallel_calls:
            calls = [Call(UNNAMED, None, problem=ONE_AT_A_TIME)]
        if any(call.arguments is None for call in calls):  # the judge should see what was written
            message = plain | {"tool_calls": [call.as_field() for call in calls]}
        return (message, calls) if calls else (plain, [])

    def _has_ended(self, turn: Completion) -> bool:
        """Returns whether the turn ends with one of the model's own stop tokens, not the config's."""
        return turn.token_ids[-1] in self.shared.tokenizer.stop_ids

    def _limit_reached(self) -> FinishReason | None:
        """Returns the limit that has been reached, if any, so that the model cannot take another turn."""
        if len(self._turns) == self.spec.cfg.max_turns:
            return "turns"
        return "length" if self.num_sampled == self.max_new_tokens else None

    def _run(self, calls: list[Call]) -> FinishReason | None:
        if reason := self._limit_reached():
            return reason
        results = run_calls(calls, self.spec.tools, self.methods, self.spec.cfg)
        self._record.num_errors += sum(result.is_error for result in results)
        messages = [
            {"role": "tool", "name": call.name, "content": result.text}
            for call, result in zip(calls, results, strict=True)
        ]
        # A template may put a name or an id beside its own markup, so it gets only safe ones.
        known = {*self.spec.tools, *self.methods}
        shown = [
            Call(
                call.name if call.name in known else UNNAMED, {}, call.id if f"{call.id}".isalnum() else None
            )
            for call in calls
        ]
        with self.shared.lock:
            answer = self.shared.writer.results(shown, messages, self.prompt.template_options)
        return self._append(messages, answer)

    def _ask_user(self) -> FinishReason | None:
        if (user := self.spec.user) is None:
            return "stop"
        visible = without_reasoning([*self._opening, *self._record.messages])
        messages, columns = copy.deepcopy((visible, self.prompt.columns))
        with self._reporting_errors_as("environment.user"):
            ask = partial(user, messages, **accepted_kwargs(user, columns, skip=1))
            try:
                text = (
                    await_if_needed(ask())
                    if getattr(user, "has_own_timeout", False)
                    else self._thread.call("the user", ask)
                )
            except RequestRefused:  # what the policy wrote may be the cause
                return "turns"
            if not isinstance(text, str | None):
                raise TypeError(f"it must return text or None, got {excerpt(text)}")
        if text is None:
            return "stop"
        if reason := self._limit_reached():
            return reason
        message = {"role": "user", "content": sanitize_for_model(text, self.spec.cfg.max_result_characters)}
        with self.shared.lock:
            answer = self.shared.writer.user(message, self.prompt.template_options)
        return self._append([message], answer)

    def _append(self, messages: Sequence[Message], answer: TurnTokens) -> FinishReason | None:
        ids = (
            answer.token_ids if self._has_ended(self._turns[-1]) else [answer.end_of_turn, *answer.token_ids]
        )
        if len(ids) > self._room:
            return "context"
        self._room -= len(ids)
        self.token_ids += ids
        self._record.messages.extend(messages)
        self._record.inserts.append((self.num_sampled, ids))
        with self.shared.lock:
            self._last_text = self.shared.tokenizer.inner.decode(ids)
        return None

    def _end(self, reason: FinishReason) -> None:
        record = self._record
        record.rewards, record.environment = self.take_reward(), self.environment
        record.num_characters = sum(len(turn.text) for turn in self._turns)
        self.completion = Completion(
            transcript(record.messages, record.observation),
            [token for turn in self._turns for token in turn.token_ids],
            reason,
            [logprob for turn in self._turns for logprob in turn.logprobs],
            record,
        )

    def take_reward(self) -> dict[str, float | None]:
        """Returns the environment's reward under its class's name, and closes the environment."""
        rewards = {}
        with self._reporting_errors_as("environment.factory"):
            if hasattr(self.environment, "get_reward"):
                value = self._thread.call("get_reward", self.environment.get_reward)
                try:
                    rewards[type(self.environment).__name__] = as_reward(value)
                except ValueError as error:
                    raise ValueError(f"get_reward returned {excerpt(value)}. {error}") from None
            self._close()
        return rewards

    def abandon(self) -> None:
        with self._while_opening:
            self._is_abandoned = True
            if self._thread.is_busy:
                self._thread.end()
            self._close()

    def _close(self) -> None:
        was_open, self._is_open = self._is_open, False
        try:
            if was_open and closes(self.environment):
                self._thread.call("close", self.environment.close)
        finally:
            self._thread.end()

    @contextmanager
    def _reporting_errors_as(self, key: str) -> Iterator[None]:
        """Re-raises an error as a `RunError` under `key`. Unlike a tool's error, it is not a result."""
        try:
            yield
        except BudgetSpent:
            raise
        except Exception as error:
            raise RunError(
                f"{key} failed on {self.prompt.origin}: {type(error).__name__}: {error}"
            ) from error


def abandon(episodes: Sequence[EpisodeRunner | SingleTurn]) -> None:
    """Closes the episodes that an error or a stop interrupted, without masking that error."""
    wait([in_thread(episode.abandon) for episode in episodes if episode.completion is None], CLOSING_SECONDS)
