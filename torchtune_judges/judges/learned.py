"""`LearnedPairwiseJudge`, a small reward model that learns a teacher's taste during a run.

This class only scores, from the answers that it has been given. `training/teaching.py` asks the teacher.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.config.components import Count, check_arguments
from torchtune_judges.config.loading import parse_block
from torchtune_judges.data.label_file import pair_key, read_labels
from torchtune_judges.data.labelled_pairs import LabelledPair, PairColumns, PairReader
from torchtune_judges.errors import InputError
from torchtune_judges.judges.adapter import as_judge, build_judge
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.human import HumanPairwiseJudge
from torchtune_judges.judges.posterior import Posterior
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.state import all_parts
from torchtune_judges.records import Prompt, Rollout

log = logging.getLogger(__name__)

ENCODER = "intfloat/e5-small-v2"

Sampled = tuple[Rollout, np.ndarray]  # with its completions' features


@dataclass(frozen=True)
class Answer:
    """A comparison that has been learned."""

    step: int  # at which it was asked, or 0 if it is from `pairs`
    key: str
    gap: np.ndarray  # the first completion's features minus the second's
    first_wins: float | None  # a probability, or None for an abstention


class LearnedPairwiseJudge(BaseJudge):
    """Ranks with a linear head on a frozen `encoder`, fitted to `pairs` and to a `teacher`'s answers."""

    ranks_many = True
    reward_names = ()

    @check_arguments
    def __init__(
        self,
        teacher: Any = None,
        max_comparisons: Count = 100,
        pairs: str | Mapping[str, Any] | None = None,
        encoder: Any = ENCODER,
        device: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        rank: int = 0,
    ) -> None:
        from torchtune_judges.models.embedding import Embedder  # it loads torch

        super().__init__(rank)
        if pairs is None and (teacher is None or not max_comparisons):
            raise InputError("it needs something to learn from: a teacher and max_comparisons, or pairs.")
        teacher = {"_component_": teacher} if isinstance(teacher, str) else teacher
        if isinstance(teacher, Mapping):
            teacher = build_judge(teacher, "teacher", rank)
        self.teacher = None if teacher is None else as_judge(teacher)
        self.max_comparisons = max_comparisons if self.teacher else 0
        self.required_columns = self.teacher.required_columns if self.teacher else RequiredColumns({})
        self.embedder = Embedder(encoder, revision, trust_remote_code, device)
        self.named_parts = {"encoder": self.embedder} | ({"teacher": self.teacher} if self.teacher else {})
        self.pairs_file: Path | None
        self.pairs_file, self.labelled = (None, []) if pairs is None else _read_pairs(pairs)
        self._fits: dict[int, Posterior] = {}  # by the number of answers
        # These three are set by a run that teaches it.
        self.answers: list[Answer] = []
        self.steps_ahead = 0
        self.sampled: dict[int, list[Sampled]] | None = None  # what it has ranked, by step

    @property
    def has_human_teacher(self) -> bool:
        return self.teacher is not None and isinstance(self.teacher.source, HumanPairwiseJudge)

    @cached_property
    def given(self) -> list[Answer]:
        """What `labelled` teaches. It is embedded at first use, when the encoder's weights load."""
        return [self.answer_to(pair, step=0) for pair in self.labelled]

    def answer_to(self, pair: LabelledPair, step: int, gap: np.ndarray | None = None) -> Answer:
        """Returns what a label teaches. `gap` saves embedding the pair again."""
        if gap is None:
            gap = np.subtract(*self.embedder.features(pair.as_rollout()))
        confidence: Any = pair.columns.get("confidence")
        is_soft = isinstance(confidence, float) and 0 <= confidence < 1
        first_wins = {"pair": max(0.5, confidence) if is_soft else 1.0, "tie": 0.5}.get(pair.outcome)
        return Answer(step, pair_key(pair), gap, first_wins)

    def posterior(self, step: int) -> Posterior:
        """Returns the fit to all that was asked up to this step."""
        asked = [answer for answer in self.answers if answer.step <= step]
        known = [answer for answer in (*self.given, *asked) if answer.first_wins is not None]
        if (fit := self._fits.get(len(known))) is None:
            gaps = np.array([answer.gap for answer in known]).reshape(-1, self.embedder.num_features)
            fit = Posterior.fit(gaps, np.array([answer.first_wins for answer in known]))
            self._fits = dict(list(self._fits.items())[-self.steps_ahead - 1 :]) | {len(known): fit}
        return fit

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        verdicts = []
        for rollout in rollouts:
            done, features = rollout.prompt.trainer_state.global_step, self.embedder.features(rollout)
            if self.sampled is not None:
                self.sampled[done + 1].append((rollout, features))
            # A step that is judged ahead must not depend on how far training has got meanwhile.
            posterior = self.posterior(done - self.steps_ahead)
            scores = (features * posterior.weights).sum(axis=1)
            confidence = posterior.probability(features[scores.argmax()] - features[scores.argmin()])
            verdicts.append(Verdict.from_scores(scores.tolist(), confidence=confidence))
        return verdicts

    def start_learning(self, steps_ahead: int) -> None:
        """Forgets any earlier run, and from here on notes what it ranks."""
        self.answers, self._fits, self.steps_ahead, self.sampled = [], {}, steps_ahead, defaultdict(list)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within this block it notes nothing, so that the teacher is never asked about a held-out prompt."""
        sampled, self.sampled = self.sampled, None
        try:
            yield
        finally:
            self.sampled = sampled


def learned_parts(judges: Iterable[Any]) -> list[LearnedPairwiseJudge]:
    parts = (part for judge in judges for part in all_parts(judge))
    return list(dict.fromkeys(part for part in parts if isinstance(part, LearnedPairwiseJudge)))


def recall_teaching(judges: Iterable[Any], labels: Path) -> None:
    """Outside training, gives each learned judge the answers that its teacher gave in a run."""
    for judge in learned_parts(judges):
        judge.labelled += read_labels(labels) if judge.teacher else []
        if not judge.labelled:
            raise InputError(
                f"judge: LearnedPairwiseJudge knows nothing yet, as it has no `pairs` and {labels} has no "
                "answers. Train with it first, or use its teacher here."
            )


def warn_of_seen_prompts(judges: Iterable[Any], prompts: Sequence[Prompt], role: str) -> None:
    known = {pair.as_rollout().prompt.text for judge in learned_parts(judges) for pair in judge.labelled}
    if seen := sum(prompt.text in known for prompt in prompts):
        log.warning(
            f"Warning: LearnedPairwiseJudge has learned from labels on {seen} of the {len(prompts)} {role} "
            "prompts, which flatters the result."
        )


def _read_pairs(pairs: str | Mapping[str, Any]) -> tuple[Path, list[LabelledPair]]:
    keys = {"source": pairs} if isinstance(pairs, str) else dict(pairs)
    if not isinstance(source := keys.pop("source", None), str):
        raise InputError("pairs must be a file, or a block with `source` and the keys that name its columns.")
    labels = list(PairReader(parse_block(keys, PairColumns, "pairs"), "pairs").read_file(source))
    if not any(pair.outcome == "pair" for pair in labels):
        raise InputError(f"pairs: {source} holds no labelled pair.")
    return Path(source).expanduser().resolve(), [pair for pair in labels if pair.prompt]
