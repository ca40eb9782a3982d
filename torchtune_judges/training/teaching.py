"""Asks a learned judge's teacher about the samples of each step, within one budget for all ranks.

All ranks' samples go to rank 0, which chooses the questions, asks them and stores each answer at once. So
the number of ranks changes nothing, and a person needs only one terminal. A step's answers improve the
verdicts of the steps after it.
"""

import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from torchtune_judges.concurrency.threads import thread_pool
from torchtune_judges.config.schema import DataKeys, StepKeys
from torchtune_judges.data.label_file import LabelFile, pair_key
from torchtune_judges.data.labelled_pairs import LabelledPair, Outcome
from torchtune_judges.errors import InputError
from torchtune_judges.hosted.budget import SECONDS_AFTER_A_SIGNAL, SECONDS_AFTER_AN_ERROR
from torchtune_judges.judges.adapter import Judge
from torchtune_judges.judges.human import ONLY_AS_TEACHER, HumanPairwiseJudge
from torchtune_judges.judges.learned import Answer, LearnedPairwiseJudge, Sampled, learned_parts
from torchtune_judges.judges.posterior import Posterior
from torchtune_judges.judges.state import all_parts, stateful_parts
from torchtune_judges.labelling.session import ask_person
from torchtune_judges.labelling.terminal import check_terminal
from torchtune_judges.processes.shutdown import open_store
from torchtune_judges.processes.world import World
from torchtune_judges.records import Rollout
from torchtune_judges.sampling.base import Interruptible
from torchtune_judges.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

MAX_CANDIDATES = 8192  # in a step, which bounds the time that choosing takes
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Question:
    rollout: Rollout  # of two completions, in the order in which they were sampled
    gap: np.ndarray

    @property
    def pair(self) -> LabelledPair:
        return LabelledPair.of_rollout(self.rollout)


def find_student(judge: Judge, others: Sequence[Judge], cfg: DataKeys) -> LearnedPairwiseJudge | None:
    """Returns the part of the training judge that has a teacher to ask, and refuses what cannot work."""
    learned = learned_parts([judge, *others])
    teachers = [part.teacher.source for part in learned if part.teacher]
    people = (part for one in (judge, *others) for part in all_parts(one) if _is_human(part))
    if any(all(person is not teacher for teacher in teachers) for person in people):
        raise InputError(ONLY_AS_TEACHER)
    students = [part for part in learned_parts([judge]) if part.max_comparisons]
    if any(part not in students and not part.labelled for part in learned):
        raise InputError(
            "eval: only an online run's own judge is taught. This LearnedPairwiseJudge needs `pairs`."
        )
    if len(students) > 1:
        raise InputError("judge: a run can teach only one LearnedPairwiseJudge.")
    if students and cfg.has_factories:
        raise InputError(
            "judge: LearnedPairwiseJudge cannot go with environment.factory, as its teacher is asked in "
            "another process than the one that holds the environment."
        )
    if students and cfg.sampling.steps_ahead and stateful_parts(students[0].teacher):
        raise InputError("sampling.steps_ahead: cannot go with a teacher that has a state_dict.")
    return students[0] if students else None


def _is_human(part: Any) -> bool:
    return isinstance(part, HumanPairwiseJudge)


def comparisons_due(step: int, last_step: int, budget: int) -> int:
    """Returns how many may have been asked by the end of a step. Half come in the first quarter of a run.

    >>> [comparisons_due(step, 16, 40) for step in (1, 4, 9, 16)]
    [10, 20, 30, 40]
    """
    return min(budget, math.ceil(budget * math.sqrt(step / max(1, last_step))))


class Teaching:
    """Every rank must call each method. Creating it needs no weights."""

    def __init__(self, student: LearnedPairwiseJudge, cfg: StepKeys, world: World, folder: RunFolder) -> None:
        self.student = student
        self.teacher: Any = student.teacher
        self.world = world
        self.folder = folder
        self.steps_ahead = cfg.sampling.steps_ahead
        model = student.embedder.model
        self.encoder = "@".join(filter(None, [model.name, model.files.revision]))
        self._in_flight: list[Future[None]] = []
        self._store = open_store() if world.size > 1 else None
        self._file: LabelFile | None = None
        self._committed = 0
        self._metrics: dict[str, float | None] = {}
        if student.pairs_file == folder.teacher_labels.resolve():
            raise InputError(f"judge.pairs: this run writes {folder.teacher_labels}. Name a copy of it.")
        student.start_learning(self.steps_ahead)
        if world.is_main and self.student.has_human_teacher:
            check_terminal("judge.teacher: HumanPairwiseJudge")

    def open_labels(self, starts_anew: bool) -> None:
        """Opens the file of answers. Call it while holding the folder's lock."""
        path = self.folder.teacher_labels
        if self.world.is_main:
            if starts_anew and path.exists() and path.stat().st_size:
                kept = path.rename(self.folder.new_set_aside() / path.name)
                log.info(f"The earlier run's labels are now in {kept}. To build on them, set judge.pairs.")
            self._file = LabelFile(path)

    def resume(self, step: int, last_step: int) -> None:
        """Learns any answer up to this step that the checkpoint lacks, as after a change of encoder."""
        self._committed = step
        # A later answer could change no verdict.
        self._last_step = last_step - 1 - self.steps_ahead
        known = {answer.key for answer in self.student.answers}
        lacking = [one for one in self._stored() if _step_of(one) <= step and pair_key(one) not in known]
        found = [self.student.answer_to(pair, _step_of(pair)) for pair in lacking]
        self.student.answers += self.world.from_main(found)

    def _stored(self) -> list[LabelledPair]:
        return self._file.pairs if self._file else []

    def teach(self, interruptible: Interruptible) -> None:
        """Asks about the samples that the judge has ranked in this step, and has it learn the answers."""
        step, student = self._committed + 1, self.student
        parts = self.world.gather_on_main((student.sampled or {}).pop(step, []))
        sampled = sorted((one for part in parts for one in part), key=lambda one: one[0].prompt.place)
        answers: list[Answer] = []
        with interruptible(), self._others_waiting(step):
            if self.world.is_main:
                answers = self._lesson(step, sampled)
        answers = self.world.from_main(answers)
        weights = student.posterior(step - 1).weights
        # In an answer that names a winner, the winner comes first.
        guesses = [float(one.gap @ weights) for one in answers if one.first_wins not in (None, 0.5)]
        agreed = [guess > 0 for guess in guesses if guess]
        student.answers = [*student.answers, *answers]
        self._metrics = {
            "judge/teacher_comparisons": len(answers),
            "judge/teacher_predictions": len(agreed),
            "judge/teacher_agreement": sum(agreed) / len(agreed) if agreed else None,
        }

    def _lesson(self, step: int, sampled: Sequence[Sampled]) -> list[Answer]:
        """Returns the step's answers. Those from an earlier try at this step are not asked for again."""
        student, stored = self.student, {pair_key(pair): pair for pair in self._stored()}
        learned = {answer.key for answer in student.answers}
        waiting = {key: pair for key, pair in stored.items() if key not in learned}
        earlier = {key: pair for key, pair in waiting.items() if _step_of(pair) <= step}
        due = comparisons_due(step, self._last_step, student.max_comparisons) - len(learned)
        room = student.max_comparisons - len(learned) - len(waiting)

        taken = learned | {answer.key for answer in student.given} | waiting.keys() - earlier.keys()
        chosen = self._choose(sampled, student.posterior(step - 1), due, taken)
        new = [key for key in chosen if key not in earlier][: max(0, min(due - len(earlier), room))]
        labels = earlier | dict(zip(new, self._ask([chosen[key] for key in new], step), strict=True))
        answers = []
        for key in sorted(labels):
            gap = chosen[key].gap if key in chosen else None
            if gap is not None and _first_answer(labels[key]) != _first_answer(chosen[key].pair):
                gap = -gap
            answers.append(student.answer_to(labels[key], step, gap))
        return answers

    def _choose(
        self, sampled: Sequence[Sampled], posterior: Posterior, count: int, taken: set[str]
    ) -> dict[str, Question]:
        """Returns up to `count` new questions, by their keys."""
        candidates = _candidates(sampled) if count > 0 else []
        chosen: dict[str, Question] = {}
        while candidates and len(chosen) < count:
            picks = posterior.least_sure(np.array([one.gap for one in candidates]), count - len(chosen))
            keyed = ((pair_key(candidates[index].pair), candidates[index]) for index in picks)
            chosen |= {key: question for key, question in keyed if key not in taken}
            candidates = [one for index, one in enumerate(candidates) if index not in picks]
        return chosen

    def _ask(self, questions: Sequence[Question], step: int) -> list[LabelledPair]:
        labels: dict[int, LabelledPair] = {}
        file: Any = self._file
        self._in_flight = []

        def keep(index: int, outcome: Outcome, winner: int | None, confidence: float = 1.0) -> None:
            pair = questions[index].pair.decided(outcome, winner)
            details = {"confidence": float(confidence)} if outcome == "pair" else {}
            file.add(pair, **details, asked_at_step=step)
            labels[index] = replace(pair, columns=details)

        def ask_judge(index: int) -> None:
            # The call lists itself, since a signal can interrupt `submit` once the call has begun.
            self._in_flight.append(ended := Future[None]())
            try:
                [verdict] = self.teacher.compare([questions[index].rollout])
                keep(index, verdict.outcome, verdict.winner, verdict.confidence)
            finally:
                ended.set_result(None)

        def title(index: int) -> str:
            number = len(self.student.answers) + index + 1
            return (
                f"Step {step}, pair {index + 1} of {len(questions)} ({number} of "
                f"{self.student.max_comparisons} in the run). Which answer is better?"
            )

        if questions and self.student.has_human_teacher:
            if not ask_person([one.pair for one in questions], keep, file.undo, title):
                signal.raise_signal(signal.SIGINT)  # which saves the run and stops it
        elif self.teacher.thread_safe:
            pool = thread_pool()
            try:
                for future in as_completed([pool.submit(ask_judge, n) for n in range(len(questions))]):
                    future.result()
            except Exception:
                pool.shutdown(wait=False, cancel_futures=True)
                # Once the error is reported, any rank may end this one.
                self._wait_for_answers(SECONDS_AFTER_AN_ERROR)
                raise
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        else:
            for index in range(len(questions)):
                ask_judge(index)
        return [labels[index] for index in range(len(questions))]

    @contextmanager
    def _others_waiting(self, step: int) -> Iterator[None]:
        """Has the other ranks wait for rank 0 in torchrun's store. A collective call would time out."""
        key = f"taught/{step}"
        try:
            yield
        finally:
            if self._store is not None and self.world.is_main:
                self._store.set(key, "1")
        while self._store is not None and not self._store.check([key]):
            time.sleep(POLL_SECONDS)

    def commit(self, step: int) -> dict[str, float | None]:
        """Marks the step as complete, and returns its metrics."""
        self._committed, metrics, self._metrics = step, self._metrics, {}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        answers = (replace(one, gap=one.gap.tolist()) for one in self.student.answers)
        kept = [astuple(answer) for answer in answers if answer.step <= self._committed]
        return {"encoder": self.encoder, "answers": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("encoder") == self.encoder:
            stored = (Answer(*fields) for fields in state["answers"])
            self.student.answers = [replace(one, gap=np.array(one.gap)) for one in stored]

    def _wait_for_answers(self, seconds: float) -> None:
        wait(list(self._in_flight), seconds)

    def close(self) -> None:
        """Lets the answers that are under way reach the file first."""
        self._wait_for_answers(SECONDS_AFTER_A_SIGNAL)
        self.student.sampled = None
        if self._file is not None:
            self._file.close()


def _candidates(sampled: Sequence[Sampled]) -> list[Question]:
    """Returns the pairs of different answers to one prompt. Of a large step, it takes an even sample."""
    every = math.ceil(sum(math.comb(len(features), 2) for _, features in sampled) / MAX_CANDIDATES) or 1
    places = ((*one, a, b) for one in sampled for a, b in combinations(range(len(one[1])), 2))
    return [
        Question(replace(rollout, completions=(rollout.completions[a], rollout.completions[b])), gap)
        for number, (rollout, features, a, b) in enumerate(places)
        if number % every == 0 and (gap := features[a] - features[b]).any()
    ]


def _first_answer(pair: LabelledPair) -> str:
    return pair_key(replace(pair, answers=(pair.answers[0], pair.answers[0])))


def _step_of(pair: LabelledPair) -> int:
    """A label that the user has added to the file counts from the start."""
    step = pair.columns.get("asked_at_step")
    return step if isinstance(step, int) else 0
