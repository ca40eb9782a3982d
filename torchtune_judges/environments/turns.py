"""Writes the turns that answer the model, as its chat template would.

Many templates change earlier turns when they render a longer chat. So the real conversation is never rendered
again. A short dummy chat is, and the ids that follow its last assistant turn are appended.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtune_judges.environments.calls import Call
from torchtune_judges.errors import InputError
from torchtune_judges.models.tokenizer import QUESTION, HuggingFaceTokenizer
from torchtune_judges.records import Message

MARK = "StandInEnd"  # the last words of the dummy chat's assistant turn
PARAMETER = {"text": {"type": "string", "description": "Any text."}}
PROBE_CALL = Call("probe", {"text": MARK})
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": PARAMETER, "required": ["text"]},
    },
}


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
        errors = []
        for turn, answers in _spellings(calls, results):
            try:
                return self._after(turn, answers, options)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def example_call(self) -> tuple[str, str]:
        """Returns the text that prompts the model's turn, and `PROBE_CALL` as the model would write it."""
        options, result = {"tools": [PROBE_SCHEMA]}, {"role": "tool", "name": "probe", "content": "TheResult"}
        answer = self.results([PROBE_CALL], [result], options)
        if result["content"] not in self.tokenizer.inner.decode(answer.token_ids):
            raise InputError("the model's chat template leaves tool results out")
        before = self.tokenizer.render([QUESTION], options)
        for turn, _ in _spellings([PROBE_CALL], [result]):
            try:
                whole = self.tokenizer.render([QUESTION, turn], options | {"add_generation_prompt": False})
            except InputError:
                continue
            head, _, tail = whole.partition(MARK)
            end = self.tokenizer.inner.decode([answer.end_of_turn])
            # The two may diverge a little early, where only one of them opens a thinking block.
            cue = before.rpartition(QUESTION["content"])[2]
            own = head.rpartition(QUESTION["content"])[2]
            shared = next(n for n in range(len(cue), -1, -1) if own.startswith(cue[:n]) and _is_edge(cue, n))
            return before[: len(before) - len(cue) + shared], own[shared:] + MARK + tail.partition(end)[0]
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


def _spellings(calls: Sequence[Call], results: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yields variants of a turn with its results, as some templates require ids, or arguments as JSON."""
    for has_ids, as_json in [(False, False), (True, False), (False, True), (True, True)]:
        fields, answers = [], []
        for number, (call, result) in enumerate(zip(calls, results, strict=True), start=1):
            arguments = {"text": MARK if number == len(calls) else ""}
            # Mistral's takes only ids of nine letters or digits.
            call_id = f"call{number:05d}" if has_ids else call.id
            fields.append(Call(call.name, arguments, call_id).as_field())
            if as_json:
                fields[-1]["function"]["arguments"] = json.dumps(arguments)
            answers.append({**result, "name": call.name, **({"tool_call_id": call_id} if call_id else {})})
        yield {"role": "assistant", "content": "", "tool_calls": fields}, answers
