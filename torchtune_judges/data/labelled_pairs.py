"""Reads a file of labelled pairs, in the layouts that preference data sets use."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, StrictInt

from torchtune_judges.columns import RequiredColumns, checked_depth, from_text
from torchtune_judges.config.settings import Settings
from torchtune_judges.data.answer_cells import (
    as_completion,
    as_turns,
    beside_a_pair,
    ended,
    find_column,
    label_text,
    prompt_in,
    read_answer,
    read_turns,
    with_system,
    without_answer,
)
from torchtune_judges.data.conversation import is_blank
from torchtune_judges.data.rows import ColumnMapper, fold
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt, Rollout, as_chat

Outcome = Literal["pair", "tie", "abstain"]

# The column names that are tried where the config gives none.
USUAL_NAMES = {
    "prompt": ["prompt", "instruction", "question", "input", "conversations", "messages"],
    "first": ["chosen", "output_1", "response_1", "response_a"],
    "second": ["rejected", "output_2", "response_2", "response_b"],
    "label": ["label", "winner", "preference"],
}
# Text columns that cannot be a prompt
METADATA = re.compile(r"(.*_)?(id|uid|uuid|source|origin|split|subset|category|model|language|lang)")
# A line with all of these is from a run's pair log.
LOG_KEYS = {"step", "row", "outcome", "scores", "tokens", "finish_reasons", "conversation"}
# What such a line holds beside the pair and its prompt's columns
LOG_ONLY = {"step", "row", "scores", "tokens", "conversation", "rewards", "extra", "open_thought", "preamble"}


class PairColumns(Settings):
    prompt_column: str | None = None
    first_column: str | None = None
    second_column: str | None = None
    label_column: str | None = None
    labels: list[StrictInt | str] = Field(default_factory=list)  # what "first" and "second" are called
    column_map: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class LabelledPair:
    prompt: list[Message]  # empty if the row's is
    answers: tuple[list[Message], list[Message]]  # the turns of each side, the better one first
    outcome: Outcome
    columns: Mapping[str, Any]
    origin: str = "the pair"
    conversation: list[Message] | None = None  # if a run put a system prompt or examples before `prompt`

    def as_rollout(self, row: int = 0) -> Rollout:
        content = self.prompt if len(self.prompt) > 1 else self.prompt[0]["content"]
        prompt = Prompt(content, self.conversation or self.prompt, self.columns, row=row, origin=self.origin)
        return Rollout(prompt, tuple(map(as_completion, self.answers)))

    @classmethod
    def of_rollout(cls, rollout: Rollout) -> "LabelledPair":
        """Takes a rollout of two completions, which nobody has judged yet."""
        first, second = (
            ended(
                one.episode.messages if one.episode else as_turns(one.text, one.open_thought),
                one.finish_reason,
            )
            for one in rollout.completions
        )
        prompt = rollout.prompt
        return cls(
            as_chat(prompt.content),
            (first, second),
            "abstain",
            prompt.columns,
            prompt.origin,
            prompt.messages,
        )

    def decided(self, outcome: Outcome, winner: int | None) -> "LabelledPair":
        first, second = self.answers
        return replace(self, answers=(second, first) if winner else (first, second), outcome=outcome)


class PairReader:
    """Turns rows into pairs. `section` is the config's block with the `PairColumns`, for messages."""

    def __init__(
        self, cfg: PairColumns, section: str, needs: Mapping[str, str] | None = None, has_labels: bool = True
    ) -> None:
        if cfg.labels and len(set(cfg.labels)) != 2:
            raise InputError(
                f"{section}.labels: expected two labels, the first's and the second's, got {cfg.labels}."
            )
        self.cfg = cfg
        self.section = section
        self.has_labels = has_labels
        self.joins_input = cfg.prompt_column is None
        self.needs = RequiredColumns(needs or {})
        self.mapper = ColumnMapper(needs or {}, cfg.column_map, section)
        self.given = {role: getattr(cfg, f"{role}_column") for role in USUAL_NAMES}
        self.usual = USUAL_NAMES | {role: [name] for role, name in self.given.items() if name}
        self.wanted = [name for names in self.usual.values() for name in names]
        self._names: dict[tuple[str, ...], dict[str, Any]] = {}

    def read_file(self, source: str, reads_ties: bool = True) -> Iterator[LabelledPair]:
        for origin, row in read_rows(source, self.wanted, "train", {}):
            try:
                pair = self.read(row, origin, reads_ties)
                if pair.outcome == "pair" and not pair.prompt:
                    has_column = self._find(row)["prompt"]
                    raise InputError("the prompt is empty.") if has_column else self._no_column(row, "prompt")
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
            yield replace(pair, prompt=without_answer(pair.prompt))

    def read(self, row: Any, origin: str, reads_ties: bool = True) -> LabelledPair:
        """Without `reads_ties`, a row that prefers neither side gives only its outcome."""
        if not isinstance(row, dict):
            raise InputError("expected an object with columns.")
        conversation = logged_prompt(row)[1] if row.keys() >= LOG_KEYS else None
        row = _from_pair_log(row) if conversation else checked_depth(row)
        names = self._find(row)
        outcome, winner = self._verdict(row, names) if self.has_labels else ("pair", 0)
        if outcome != "pair" and not reads_ties:
            return LabelledPair([], ([], []), outcome, {}, origin)
        prompt, answers = self._conversation(row, names)
        if isinstance(reasons := from_text(row.get("finish_reasons")), list) and len(reasons) == 2:
            answers = ended(answers[0], reasons[0]), ended(answers[1], reasons[1])
        columns = {
            name: value
            for name, value in self.mapper(row).items()
            if name in self.needs or name not in names.values()
        }
        if outcome == "pair":
            self.needs.check(columns)
        return LabelledPair(prompt, answers, outcome, columns, origin, conversation).decided(outcome, winner)

    def holds_whole_texts(self, row: Any) -> bool:
        """Whether the row is two plain texts that start with their prompt, as in TRL's implicit layout."""
        if not isinstance(row, dict) or (names := self._find(row))["prompt"]:
            return False
        sides = [row[names[side]] for side in ("first", "second")]
        # Any other text could be the prompt, under a name that we do not know.
        texts = [
            cell
            for name, cell in row.items()
            if isinstance(cell, str) and not METADATA.fullmatch(fold(name)) and name not in names.values()
        ]
        return not texts and all(isinstance(one, str) and len(read_turns(one)) == 1 for one in sides)

    def _find(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if (header := tuple(row)) not in self._names:
            names = {role: find_column(row, usual) for role, usual in self.usual.items()}
            for role in (role for role, name in names.items() if name is None):
                if self.given[role] or role in ("first", "second"):
                    raise self._no_column(row, role)
            self._names = {header: names}
        return self._names[header]

    def _no_column(self, row: Mapping[str, Any], role: str) -> InputError:
        return InputError(
            f'no column "{self.usual[role][0]}". Columns: {", ".join(row)}. Set {self.section}.{role}_column.'
        )

    def _verdict(self, row: Mapping[str, Any], names: Mapping[str, Any]) -> tuple[Outcome, int | None]:
        cfg = self.cfg
        if cfg.label_column is None and fold(names["first"]) == "chosen":
            return (row["outcome"], None) if row.get("outcome") in ("tie", "abstain") else ("pair", 0)
        if names["label"] is None:
            sides = f"{{chosen: {names['first']}, rejected: {names['second']}}}"
            always = f" If the first is always the better, set dataset.column_map={sides} instead."
            raise InputError(str(self._no_column(row, "label")) + always * (self.section == "dataset"))
        label = label_text(row[names["label"]])
        if is_blank(row[names["label"]]):
            return "abstain", None
        if label.startswith("tie"):
            return "tie", None
        for first, second in (
            [[str(name).lower() for name in cfg.labels]] if cfg.labels else [["1", "2"], ["a", "b"]]
        ):
            if label in (first, second):
                return "pair", int(label == second)
        if cfg.labels and label == "0":  # it is neither side's
            return "tie", None
        # Data sets disagree on whether 1 is the second of two, or "yes, the first".
        raise InputError(
            f"the label \"{label}\" is unclear. Name the first's and the second's, as in "
            f"{self.section}.labels=[0,1]. With {self.section}.labels=[1,2], 0 is a tie."
        )

    def _conversation(
        self, row: Mapping[str, Any], names: Mapping[str, Any]
    ) -> tuple[list[Message], tuple[list[Message], list[Message]]]:
        """Returns the prompt's messages and each side's turns. A side may be a chat that holds the prompt."""
        cells = row[names["first"]], row[names["second"]]
        if self.holds_whole_texts(row):
            text = _shared_start(*cells)
            return as_chat(text) * bool(text.strip()), (
                as_turns(cells[0][len(text) :]),
                as_turns(cells[1][len(text) :]),
            )
        prompt = prompt_in(row, names["prompt"], self.joins_input)
        chats = [read_answer(prompt, cell) for cell in cells]
        if whole := [chat.messages for chat in chats if chat.is_whole]:
            prompt = whole[0][: _prompt_size(whole)]
        elif names["prompt"] is None and any(chat.messages[0]["content"].strip() for chat in chats):
            raise self._no_column(row, "prompt")
        first, second = (
            chat.messages[len(prompt) if chat.is_whole else chat.prompt_size :] or as_turns("")
            for chat in chats
        )
        # A column that holds a whole chat ends in an answer, which the two sides replace.
        if fold(names["prompt"] or "") != "prompt" or prompt[-1:] in (first, second):
            prompt = without_answer(prompt)
        return with_system(prompt, row), (first, second)


def read_pairs(
    source: str, cfg: PairColumns, section: str, required_columns: Mapping[str, str]
) -> tuple[list[Rollout], int]:
    """Returns the labelled pairs, better text first, and the number of rows that prefer neither text."""
    rows = list(PairReader(cfg, section, required_columns).read_file(source, reads_ties=False))
    if not (pairs := [pair for pair in rows if pair.outcome == "pair"]):
        raise InputError(f"{source} holds no labelled pair.")
    return [pair.as_rollout(row) for row, pair in enumerate(pairs)], len(rows) - len(pairs)


def _shared_start(first: str, second: str) -> str:
    """Returns the texts' common start, up to the end of a word in a script that has spaces."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    return shared if first == second else re.sub(r"\s*[^\s\u0e00-\uffff]*\Z", "", shared)


def _prompt_size(chats: Sequence[list[Message]]) -> int:
    """Returns the number of turns up to the answer at which the chats part."""
    first, last = chats[0], chats[-1]
    shared = next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    size = min(shared, *(len(chat) - (chat[-1]["role"] == "assistant") for chat in chats))
    is_asked = any(turn["role"] == "user" for turn in first[:size])
    if not is_asked or any(turn["role"] != "assistant" for chat in chats for turn in chat[size : size + 1]):
        raise InputError("the two chats differ before their answers, so they answer different prompts.")
    return size


def logged_prompt(line: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    """Returns a log line's prompt as its data set had it, and with what the run's config put before it."""
    conversation = line.get("conversation") or as_chat(line["prompt"])
    return [one for n, one in enumerate(conversation) if n not in line.get("preamble", ())], conversation


def _from_pair_log(line: dict[str, Any]) -> dict[str, Any]:
    """Returns a row with all that the policy saw and wrote, and the columns that its prompt had."""
    turns = line.get("messages")
    is_episode = isinstance(turns, list) and len(turns) == 2 and all(isinstance(one, list) for one in turns)
    sides = [as_turns(line[side], line.get("open_thought")) for side in ("chosen", "rejected")]
    chosen, rejected = line["messages"] if is_episode else sides
    own = {*LOG_ONLY, "prompt", "chosen", "rejected", *["messages"] * is_episode}
    columns = beside_a_pair({name: value for name, value in line.items() if name not in own})
    return columns | {"prompt": logged_prompt(line)[0], "chosen": chosen, "rejected": rejected}
