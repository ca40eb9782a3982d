"""Writes the turns that answer the model, as its chat template would.

Many templates change earlier turns when they render a longer chat. So the real conversation is never rendered
again. A short dummy chat is, and the ids that follow its last assistant turn are appended.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchtune_judges.environments.calls import Call
from torchtune_judges.environments.spec import Schema
from torchtune_judges.errors import InputError
from torchtune_judges.models.tokenizer import QUESTION, HuggingFaceTokenizer, unmarked
from torchtune_judges.records import Message

MARK = "StandInEnd"  # the last words of the dummy chat's assistant turn


@dataclass(frozen=True)
class TurnTokens:
    end_of_turn: int  # the token with which the template ends the model's turn
    token_ids: list[int]  # from there to the start of the model's next turn


class TurnWriter:
    """Tokenizes tool results and user turns. `options` are those that the prompt was rendered with."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self.tokenizer = tokenizer

    def user(self, message: Message, options: Mapping[str, Any]) -> TurnTokens:
        return self._after({"role": "assistant", "content": MARK}, [message], options)

    def results(
        self, calls: Sequence[Call], results: Sequence[Message], options: Mapping[str, Any]
    ) -> TurnTokens:
        texts = [""] * (len(calls) - 1) + [MARK]
        dummies = [Call(call.name, {"text": text}, call.id) for call, text in zip(calls, texts, strict=True)]
        errors = []
        for spelled in (dummies, _with_ids(dummies)):
            answers = [
                {**result, "name": call.name, **({"tool_call_id": call.id} if call.id else {})}
                for call, result in zip(spelled, results, strict=True)
            ]
            try:
                return self._after(_calling(spelled), answers, options)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def shows_results(self, count: int, options: Mapping[str, Any]) -> bool:
        """Returns whether the template shows the model every result of a turn with `count` calls."""
        results = [{"role": "tool", "content": f"TheResult{number}"} for number in range(count)]
        answer = self.results([Call("probe", {})] * count, results, options)
        return all(result["content"] in self.tokenizer.inner.decode(answer.token_ids) for result in results)

    def as_written(self, calls: Sequence[Call], schema: Schema) -> tuple[str, str]:
        """Returns the text that prompts the model's turn, and these calls as the model would write them."""
        options: dict[str, Any] = {"tools": [schema]}
        before = self.tokenizer.render([QUESTION], options)
        stops = "|".join(re.escape(self.tokenizer.inner.decode([token])) for token in self.tokenizer.stop_ids)
        for spelled in (calls, _with_ids(calls)):
            try:
                whole = self.tokenizer.render(
                    [QUESTION, _calling(spelled)], options | {"add_generation_prompt": False}
                )
            except InputError:
                continue
            # The two may diverge a little early, where only one of them opens a thinking block.
            cue, own = (text.rpartition(QUESTION["content"])[2] for text in (before, whole))
            shared = next(n for n in range(len(cue), -1, -1) if own.startswith(cue[:n]) and _is_edge(cue, n))
            head, name, tail = own[shared:].partition(calls[0].name)
            written = head + name + (re.split(stops, tail)[0] if stops else tail)
            return before[: len(before) - len(cue) + shared], unmarked(written)
        raise InputError("the model's chat template cannot end with a tool call")

    def _after(self, turn: Message, answers: Sequence[Message], options: Mapping[str, Any]) -> TurnTokens:
        closing = self._ids_after_mark([turn], {**options, "add_generation_prompt": False})
        guarded = [m | {"content": self.tokenizer.without_control_tokens(m["content"])} for m in answers]
        following = self._ids_after_mark([turn, *guarded], options)
        # Some models have no token that ends a turn, and stop at the one that opens the next.
        stops = (n for ids in (closing, following) for n, i in enumerate(ids) if i in self.tokenizer.stop_ids)
        if (end := next(stops, None)) is None or end >= len(following):
            raise InputError("the model's chat template ends no turn with one of the model's stop tokens")
        return TurnTokens(following[end], following[end + 1 :])

    def _ids_after_mark(self, messages: list[Message], options: Mapping[str, Any]) -> list[int]:
        _, mark, rest = self.tokenizer.render([QUESTION, *messages], options).partition(MARK)
        if not mark:
            raise InputError("the model's chat template leaves out what the assistant says or calls")
        return self.tokenizer.encode_rendered(rest)


def _is_edge(text: str, index: int) -> bool:
    """Returns whether `index` is outside any `<...>` tag."""
    return text.rfind("<", 0, index) <= text.rfind(">", 0, index)


def _calling(calls: Sequence[Call]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call.as_field() for call in calls]}


def _with_ids(calls: Sequence[Call]) -> list[Call]:
    """Some templates require ids, and Mistral's takes only those of nine letters or digits."""
    return [replace(call, id=f"call{number:05d}") for number, call in enumerate(calls, start=1)]
