"""`torchtune-judges label`: has a person choose between two answers, and stores each choice at once."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from torchtune_judges.config.loading import parse_config, with_overrides
from torchtune_judges.data.answer_cells import as_completion, as_turns, ended
from torchtune_judges.data.label_file import LabelFile, pair_key
from torchtune_judges.data.labelled_pairs import LabelledPair, Outcome, PairColumns, PairReader, logged_prompt
from torchtune_judges.errors import InputError, logging_to_stderr
from torchtune_judges.labelling.session import ask_person
from torchtune_judges.labelling.terminal import check_terminal
from torchtune_judges.records import Message
from torchtune_judges.storage.ownership import by_step
from torchtune_judges.storage.run_folder import Line, RunFolder, is_episode, read_lines

# What an evaluation's line holds besides the row's columns
SAMPLE_KEYS = {"row", "sample", "prompt", "text", "tokens", "finish_reason", "rewards", "extra", "verdict"}
SAMPLE_KEYS |= {"part", "messages", "starting_model", "conversation", "preamble", "open_thought"}


def run_label(source: str, labels: Path, only: str | None, overrides: list[str]) -> None:
    check_terminal("label")
    keys = [override.removeprefix("label.") for override in overrides]
    columns, labels = parse_config(with_overrides({}, keys), PairColumns), labels.expanduser()
    with logging_to_stderr():
        held_out, others = map(_to_ask, _read(source, labels, only, columns))
    pairs = held_out | others
    if not pairs:
        raise InputError(f"{source} holds no pair of different answers.")
    with closing(LabelFile(labels)) as file:
        known = {pair_key(pair): pair for pair in file.pairs}
        open_keys = [key for key in pairs if key not in known]
        added: list[LabelledPair] = []

        def keep(index: int, outcome: Outcome, winner: int | None) -> None:
            file.add(label := pairs[open_keys[index]].decided(outcome, winner))
            added.append(label)

        def undo() -> None:
            file.undo()
            added.pop()

        def title(index: int) -> str:
            return f"Pair {len(pairs) - len(open_keys) + index + 1} of {len(pairs)}. Which answer is better?"

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
        with suppress(KeyboardInterrupt):
            if open_keys:
                ask_person([pairs[key] for key in open_keys], keep, undo, title)
    known |= zip(open_keys, added, strict=False)
    print(_summary(labels, known, left=len(open_keys) - len(added)))
    if held_out and held_out.keys() <= known.keys():  # sooner, it could sway the person
        print(_tally(held_out, known))


def _read(
    source: str, labels: Path, only: str | None, columns: PairColumns
) -> tuple[list[LabelledPair], list[LabelledPair]]:
    """Returns the held-out answers beside the starting model's, and the other pairs."""
    folder, reader = RunFolder(source), PairReader(columns, "label", has_labels=False)
    if (
        labels.resolve() in (folder.path.resolve(), folder.pairs.resolve())
        or labels.name == folder.teacher_labels.name
    ):
        raise InputError(f"{labels} holds the pairs to label, or is a run's own. Name another file.")
    if not (folder.metrics.exists() or folder.fingerprint.exists()):
        if only:
            raise InputError(f"--only: chooses among a run's pairs, and {source} is no run's folder.")
        return [], list(reader.read_file(source))
    logged = (line for line in read_lines(folder.pairs) if only != "held-out")
    trained = [reader.read(line, f"{folder.pairs}, step {line['step']}") for line in logged]
    return list(_before_and_after(folder) if only != "training" else ()), trained


def _before_and_after(folder: RunFolder) -> Iterator[LabelledPair]:
    """Yields the last evaluation's answers, each before the starting model's."""
    if not (step := max(by_step(folder.eval, ".jsonl"), default=0)):
        return
    names = {name for line in read_lines(folder.metrics) for name in line}
    start = {(line["row"], line.get("sample")): line for line in read_lines(folder.samples(0))}
    for line in read_lines(folder.samples(step)):
        if (old := start.get((line["row"], line.get("sample")))) and old["prompt"] == line["prompt"]:
            columns = {name: value for name, value in line.items() if name not in SAMPLE_KEYS}
            columns |= {name: columns.pop(f"row_{name}") for name in SAMPLE_KEYS if f"row_{name}" in columns}
            prompt, conversation = logged_prompt(line)
            yield LabelledPair(
                prompt,
                (_turns(line, names), _turns(old, names)),
                "abstain",
                columns,
                conversation=conversation,
            )


def _turns(line: Line, metric_names: set[str]) -> list[Message]:
    turns = (
        line["messages"]
        if is_episode(line, metric_names)
        else as_turns(line["text"], line.get("open_thought"))
    )
    return ended(turns, line["finish_reason"])


def _to_ask(pairs: list[LabelledPair]) -> dict[str, LabelledPair]:
    """Drops repeats and pairs that look the same. The order by key mixes a run's early and late steps."""
    differing = (
        one for one in pairs if len({as_completion(turns).answer.strip() for turns in one.answers}) > 1
    )
    # A margin belongs to the file's own label.
    unlabelled = (
        replace(one, columns={k: v for k, v in one.columns.items() if k != "margin"}) for one in differing
    )
    return dict(sorted({pair_key(pair): pair for pair in unlabelled}.items()))


def _summary(labels: Path, known: dict[str, LabelledPair], left: int) -> str:
    counts = Counter(pair.outcome for pair in known.values())
    held = f"{labels} has {counts['pair']} chosen, {counts['tie']} tied and {counts['abstain']} skipped."
    return f"{held} " + (f"To label the other {left}, run the same command." if left else "No pair is left.")


def _tally(held_out: dict[str, LabelledPair], known: dict[str, LabelledPair]) -> str:
    chosen = [(known[key], pair) for key, pair in held_out.items() if known[key].outcome == "pair"]
    wins = sum(as_completion(label.answers[0]) == as_completion(pair.answers[0]) for label, pair in chosen)
    return f"On the held-out prompts, you chose the trained model's answer in {wins} of {len(chosen)} pairs."
