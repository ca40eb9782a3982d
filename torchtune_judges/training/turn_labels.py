"""Tokenizes stored turns, with labels on the assistant's alone.

Each of the assistant's turns is trained after the very prompt that would be sampled from. Where a chat
template rewrites earlier turns, as many do with reasoning, a chat therefore becomes several sequences.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from torchtune_judges.chat.reasoning import open_thought
from torchtune_judges.data.stored import StoredDataset, Unusable
from torchtune_judges.errors import InputError
from torchtune_judges.models.packing import IGNORE_INDEX
from torchtune_judges.models.tokenizer import QUESTION, HuggingFaceTokenizer, unmarked
from torchtune_judges.records import Message, Prompt

MARK = "StandInAnswer"


class Labelled(NamedTuple):
    """A sequence to score. Its labels are -100 wherever the loss does not count."""

    ids: list[int]
    labels: list[int]


class TurnLabeller:
    def __init__(self, dataset: StoredDataset) -> None:
        self.dataset = dataset
        self.tokenizer = cast(HuggingFaceTokenizer, dataset.tokenizer)
        has_template = self.tokenizer.inner.chat_template is not None
        self.is_chat = has_template and not (dataset.rendered or dataset.is_plain_text)

    def document(self, prompt: Prompt) -> list[Labelled]:
        """Labels all of a plain text, which a data set holds in the place of a prompt."""
        ids = self._ended(list(prompt.token_ids))
        return [Labelled(ids, [IGNORE_INDEX, *ids[1:]])]

    def answer(self, prompt: Prompt, turns: Sequence[Message]) -> list[Labelled]:
        """Labels the assistant's turns after a prompt, except any with OpenAI's `weight: 0`.

        A turn that was cut off gets no end-of-turn token, as it had none when it was sampled.
        """
        sequences: list[Labelled] = []
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant" or turn.get("weight") == 0:
                continue
            before = [*prompt.messages, *turns[:index]]
            if index and not self.is_chat and (self.dataset.rendered or self.dataset.is_plain_text):
                raise InputError("a rendered prompt takes one answer, not several turns.")
            asked = self.tokenizer.encode_chat(before, prompt.template_options) if index else None
            context, text = asked or (list(prompt.token_ids), prompt.rendered)
            if self.is_chat:
                ids, start = self._in_chat(before, context, text, turn, prompt.template_options)
            else:
                ids, start = self._in_text(context, text, turn["content"])
            if turn.get("finish_reason") == "length":
                stops = (n for n in range(start + 1, len(ids)) if ids[n] in self.tokenizer.stop_ids)
                ids = ids[: next(stops, None)]
            labels = [IGNORE_INDEX] * start + ids[start:]
            if sequences and (last := sequences[-1]).ids == ids[: len(last.ids)] and len(last.ids) <= start:
                labels[: len(last.ids)] = sequences.pop().labels
            sequences.append(Labelled(ids, labels))
        if not sequences:
            raise Unusable("empty")
        if max(max(one.ids) for one in sequences) >= self.tokenizer.embedding_rows:
            raise InputError("an answer has a token that the model's embedding lacks. Remove that text.")
        return sequences

    def _in_text(self, context: list[int], text: str, answer: str) -> tuple[list[int], int]:
        tokenizer = self.tokenizer
        if self.dataset.rendered:
            ids = tokenizer.encode(text + answer)
        elif self.dataset.is_plain_text:
            ids = tokenizer.encode_document(text + answer)
        else:
            ids, _ = tokenizer.encode_chat([{"role": "user", "content": text + answer}], {})
        return self._ended(ids), max(1, _shared(context, ids))

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.inner.eos_token_id
        last = ids[-2] if ids[1:] and self.tokenizer.inner.decode(ids[-1:]).isspace() else ids[-1]
        return ids if end is None or last in self.tokenizer.stop_ids else [*ids, end]

    def _in_chat(
        self, before: list[Message], context: list[int], text: str, turn: Message, options: Mapping[str, Any]
    ) -> tuple[list[int], int]:
        """Returns the ids up to the end of a turn, and the index at which the turn begins."""
        closed = {**options, "add_generation_prompt": False, "continue_final_message": False}
        ids, whole = self.tokenizer.encode_chat([*before, turn], closed)
        # The template may cue the answer in one way and write it in another, but must keep the rest.
        keeps_prompt = whole.startswith(text) or self._keeps(before, whole, closed)
        names = [str(call.get("function", call).get("name")) for call in turn.get("tool_calls", ())]
        written = _squeezed(whole[max(0, _shared(text, whole) - len(open_thought(text)) - 2) :])
        if keeps_prompt and all(_squeezed(part) in written for part in (turn["content"], *names)):
            return self._closed(ids, start := _shared(context, ids)), start
        if names:
            raise Unusable("the chat template does not write its tool call as it is")
        return self._closed(context + self._appended(text, turn, closed), len(context)), len(context)

    def _keeps(self, before: list[Message], whole: str, closed: Mapping[str, Any]) -> bool:
        with suppress(InputError):
            return whole.startswith(unmarked(self.tokenizer.render(before, closed)))
        return False

    def _appended(self, prompt: str, turn: Message, closed: Mapping[str, Any]) -> list[int]:
        """Writes a turn that the template would cut or move, as the model would go on from its prompt."""
        dummy = self.tokenizer.render([QUESTION, {"role": "assistant", "content": MARK}], closed)
        content = turn["content"]
        if opened := open_thought(prompt):
            content = content.lstrip().removeprefix(opened).lstrip()
        return self.tokenizer.encode_rendered(
            self.tokenizer.escape_answer(content) + dummy.partition(MARK)[2]
        )

    def _closed(self, ids: list[int], start: int) -> list[int]:
        """Some templates end a turn only with the start of the next. The model must still learn to stop."""
        return ids if self.tokenizer.stop_ids.intersection(ids[start:]) else self._ended(ids)


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix."""
    if first == second[: len(first)]:
        return len(first)
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _squeezed(text: str) -> str:
    return "".join(text.split())
