"""Reads a file of labelled pairs, in the layouts that preference data sets use."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, StrictInt

from torchtune_judges.columns import RequiredColumns, checked_depth, from_text
from torchtune_judges.config.settings import Settings
from torchtune_judges.data.conversation import is_blank, is_message, read_chat, read_messages, read_prompt
from torchtune_judges.data.rows import ColumnMapper, fold
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.records import Completion, Message, Prompt, Rollout

# The column names that are tried where the config gives none.
USUAL_NAMES = {
    "prompt": ["prompt", "instruction", "question", "input", "conversations", "messages"],
    "first": ["chosen", "output_1", "response_1", "response_a"],
    "second": ["rejected", "output_2", "response_2", "response_b"],
    "label": ["label", "winner", "preference"],
}
TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class AuditConfig(Settings):
    prompt_column: str | None = None
    first_column: str | None = None
    second_column: str | None = None
    label_column: str | None = None
    labels: list[StrictInt | str] = Field(default_factory=list)  # what "first" and "second" are called
    column_map: dict[str, str] = Field(default_factory=dict)
    tokenizer: str | None = None


def read_pairs(
    source: str, cfg: AuditConfig, required_columns: Mapping[str, str]
) -> tuple[list[Rollout], int]:
    """Returns the labelled pairs, better text first, and the number of rows that prefer neither text."""
    given = {role: getattr(cfg, f"{role}_column") for role in USUAL_NAMES}
    wanted = [
        name for role, names in USUAL_NAMES.items() for name in ([given[role]] if given[role] else names)
    ]
    mapper = ColumnMapper(required_columns, cfg.column_map, section="audit")
    needs = RequiredColumns(required_columns)
    tokenizer = HuggingFaceTokenizer(cfg.tokenizer) if cfg.tokenizer else None
    pairs: list[Rollout] = []
    skipped = 0
    for origin, row in read_rows(source, wanted, "train", {}):
        try:
            if not isinstance(row, dict):
                raise InputError("expected an object with columns.")
            names = {role: _find(checked_depth(row), role, given[role]) for role in USUAL_NAMES}
            better = _better_side(row, names, cfg)
            if better is None:
                skipped += 1
                continue
            chat, texts = _conversation(row, names, joins_input=cfg.prompt_column is None)
            columns = {
                name: value
                for name, value in mapper(row).items()
                if name in needs or name not in names.values()
            }
            needs.check(columns)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        content = chat if len(chat) > 1 else chat[0]["content"]
        completions = [Completion(text, tokenizer.encode(text) if tokenizer else ()) for text in texts]
        prompt = Prompt(content, chat, columns, row=len(pairs), origin=origin)
        pairs.append(Rollout(prompt, (completions[better], completions[1 - better])))
    if not pairs:
        raise InputError(f"{source} holds no labelled pair.")
    return pairs, skipped


def _find(row: Mapping[str, Any], role: str, given: str | None) -> str | None:
    stored = {fold(name): name for name in row}
    found = next(
        (stored[fold(name)] for name in ([given] if given else USUAL_NAMES[role]) if fold(name) in stored),
        None,
    )
    if found is None and (given or role in ("first", "second")):
        raise _no_column(row, role, given)
    return found


def _no_column(row: Mapping[str, Any], role: str, given: str | None = None) -> InputError:
    return InputError(
        f'no column "{given or USUAL_NAMES[role][0]}". Columns: {", ".join(row)}. Set audit.{role}_column.'
    )


def _better_side(row: Mapping[str, Any], names: Mapping[str, Any], cfg: AuditConfig) -> int | None:
    if cfg.label_column is None and fold(names["first"]) == "chosen":
        return None if row.get("outcome") in ("tie", "abstain") else 0  # a run's own pair log has these
    if names["label"] is None:
        raise _no_column(row, "label")
    label = str(row[names["label"]]).strip().lower().removesuffix(".0")
    if is_blank(row[names["label"]]) or label.startswith("tie"):
        return None
    for first, second in (
        [[str(name).lower() for name in cfg.labels]] if cfg.labels else [["1", "2"], ["a", "b"]]
    ):
        if label in (first, second):
            return int(label == second)
    if cfg.labels and label == "0":  # it is neither side's
        return None
    # Data sets disagree on whether 1 is the second of two, or "yes, the first".
    raise InputError(
        f"the label \"{label}\" is unclear. Name the first's and the second's, as in audit.labels=[0,1]. "
        "With audit.labels=[1,2], 0 is a tie."
    )


def _conversation(
    row: Mapping[str, Any], names: Mapping[str, Any], joins_input: bool
) -> tuple[list[Message], list[str]]:
    """Returns the prompt's messages and the two texts. A text may be a chat that holds the prompt too."""
    first, second = (_side(row[names[side]]) for side in ("first", "second"))
    if len(first) > 1 and len(second) > 1 and read_prompt(first) != read_prompt(second):
        raise InputError("the two chats differ before their last turn, so they answer different prompts.")
    prompt = read_prompt(first) or read_prompt(row[names["prompt"]] if names["prompt"] else "")
    folded = {fold(name): value for name, value in row.items() if not is_blank(value)}
    # In Alpaca's layout, the input is the other half of the instruction. Either may be blank.
    if isinstance(prompt, str) and joins_input and fold(names["prompt"] or "") == "instruction":
        prompt = "\n\n".join(filter(None, [prompt, str(folded.get("input", ""))]))
    if not prompt:
        raise InputError("the prompt is empty.") if names["prompt"] else _no_column(row, "prompt")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(folded.get("system"), str) and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": folded["system"]}, *prompt]
    return prompt, [first[-1]["content"], second[-1]["content"]]


def _side(cell: Any) -> list[Message]:
    """Reads one side of a pair as a chat: from text, messages or a "Human: ... Assistant: ..." transcript."""
    cell = read_chat(cell)
    if is_message(message := from_text(cell)) or isinstance(cell, dict):
        cell = [message]
    if isinstance(cell, list):
        return read_messages(cell or [{"role": "assistant", "content": ""}])
    text = "" if cell is None or cell != cell else str(cell)
    before, *turns = TRANSCRIPT_TURN.split(text)
    if before or turns[:1] != ["Human"] or turns[-2] != "Assistant":
        return [{"role": "assistant", "content": text}]
    return read_messages(
        [{"from": role, "value": value} for role, value in zip(turns[::2], turns[1::2], strict=True)]
    )
