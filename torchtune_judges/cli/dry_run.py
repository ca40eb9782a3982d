"""Samples and judges a run's first prompts for a preview, projects the run, and advises what to change."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from torchtune_judges.cli.projection import EVALUATED, Projection
from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.schema import DataKeys, MachineKeys
from torchtune_judges.data import Position, PromptBatch, PromptLoader
from torchtune_judges.data.splits import PromptSplit
from torchtune_judges.errors import BudgetSpent, InputError
from torchtune_judges.evaluation.evaluator import Evaluator
from torchtune_judges.evaluation.metrics import is_criterion
from torchtune_judges.evaluation.stored_models import stored_sampler
from torchtune_judges.hosted.usage import describe_cost
from torchtune_judges.judges import Judgement, judge_rollouts
from torchtune_judges.judges.learned import LearnedPairwiseJudge
from torchtune_judges.judges.protocol import Unjudged
from torchtune_judges.models import LanguageModel
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt
from torchtune_judges.reporting.health import likely_cause, mean_rates
from torchtune_judges.reporting.pair_log import by_part, judging_metrics
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training import Pair, PairBatch
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.loading import load_for_sampling
from torchtune_judges.training.memory import device_capacity, plan_memory
from torchtune_judges.training.spending import Spending
from torchtune_judges.training.teaching import find_student

MANY_TIES, MANY_CUT_OFF = 0.7, 0.3


@dataclass(frozen=True)
class DryRun:
    model: str
    split: PromptSplit
    judgements: list[Judgement]
    errors: list[str]  # what would stop the run from starting
    num_steps: int
    step_prompts: int
    peak_bytes: float
    capacity_bytes: float
    seconds: float
    seconds_lack: str  # what that estimate leaves out, if anything
    paid: dict[str, float | None]  # the `judge/` metrics of this preview, if it asks a hosted model
    projected: dict[str, float | None]  # and those of the whole run


def dry_run(cfg: OnlineConfig, world: World, num_prompts: int, processes: int, has_reference: bool) -> DryRun:
    """Samples and judges some prompts, and estimates a run on `processes` ranks with devices like this."""
    inputs = Inputs.read(cfg, world)
    with closing(Spending(inputs.askers, RunFolder(cfg.output_dir), world)) as spending:
        try:
            return _dry_run(inputs, spending, cfg, world, num_prompts, processes, has_reference)
        except BudgetSpent as error:
            raise BudgetSpent(f"{error} Or preview fewer prompts, with --prompts.") from None


def _dry_run(
    inputs: Inputs,
    spending: Spending,
    cfg: OnlineConfig,
    world: World,
    num_prompts: int,
    processes: int,
    has_reference: bool,
) -> DryRun:
    Evaluator(cfg, world, RunFolder(cfg.output_dir), inputs)  # checks eval.keep_best
    source, split = inputs.source, inputs.split
    if (student := find_student(inputs.judge, inputs.all_judges, cfg)) is not None:
        student.start_learning(steps_ahead=0)
    kernels, planned_world = choose_kernels(source.arch, cfg, world), replace(world, size=processes)
    capacity = device_capacity(world.device) / (processes if world.device.type == "cpu" else 1)
    errors = list(_folder_errors(cfg))
    has_reference |= inputs.replay is not None and inputs.replay.needs_reference
    needs = split.longest_prompt, has_reference, capacity, kernels, inputs.all_judges, inputs.sizes
    try:
        plan = plan_memory(source.arch, cfg, planned_world, *needs)
    except InputError as error:
        errors.append(f"{error} To plan for more processes, pass --nproc_per_node.")
        plan = plan_memory(source.arch, cfg.model_copy(update={"check_memory": False}), planned_world, *needs)
    loader = PromptLoader(split, cfg, 0, processes, Position())
    budget, projection = spending.budget, Projection(cfg, loader, spending.budget)
    load_model = cache(partial(load_for_sampling, source, cfg, world, kernels, as_base=True))
    with stored_sampler(
        source,
        load_model,
        cfg,
        world,
        split.longest_prompt,
        split.some_prompt,
        inputs.episodes,
        is_served=True,
    ) as sampler:
        judgements = _sample_and_judge(sampler, inputs, cfg, world, num_prompts, projection)
        errors += _try_suites(sampler, inputs, cfg, projection)
    lacks = ["the time of answers that were cached"] if budget.saved.requests > budget.paid.requests else []
    if student is not None:
        judgements = _try_teacher(student, judgements, projection)
    projection.measure_evaluation(list(inputs.eval_judges.values()), judgements)
    if cfg.sampling.server is None:  # with servers, the model may not fit in this process
        projection.note_training(_training_seconds(load_model(), judgements, cfg, has_reference))
    else:
        lacks.append("training")
    if budget.max_cost is not None and (cost := projection.usage.cost) > budget.max_cost:
        errors.append(
            f"The run would cost about {describe_cost(cost)}, so it would stop at max_cost, after "
            f"{budget.max_cost / cost:.0%} of its steps."
        )
    paid, projected = (
        usage.as_metrics(spending.has_price) if spending.meters else {}
        for usage in (budget.paid, projection.usage)
    )
    return DryRun(
        str(cfg.pretrained or source.folder),
        split,
        judgements,
        errors,
        loader.last_step,
        loader.step_rows,
        plan.peak_bytes,
        capacity,
        projection.seconds,
        " and ".join(lacks),
        paid,
        projected,
    )


def _sample_and_judge(
    sampler: BaseSampler, inputs: Inputs, cfg: DataKeys, world: World, count: int, projection: Projection
) -> list[Judgement]:
    judgements: list[Judgement] = []
    for step, prompts in _first_steps(inputs.split, cfg, count):
        world.seed_libraries(cfg.seed, step)
        batch = PromptBatch.collate(prompts, sampler.tokenizer.pad_id)
        with projection.measuring("sample", len(prompts)):
            rollouts = sampler.sample(batch, (cfg.seed, step))
        with projection.measuring("judge", len(prompts)):
            judgements += judge_rollouts(inputs.judge, rollouts)
    if not judgements:
        raise InputError("dataset.max_prompt_tokens: the first steps have no prompt that is short enough.")
    return judgements


def _try_teacher(
    student: LearnedPairwiseJudge, judgements: list[Judgement], projection: Projection
) -> list[Judgement]:
    """Asks a learned judge's teacher about two samples of a few prompts, to project its cost.

    Until it is taught, that judge ties on everything. So its teacher's verdicts are returned in its place,
    and for a person's there are none.
    """
    ranked = {one.prompt.place: one for own in (student.sampled or {}).values() for one, _ in own}
    pairs = [replace(one, completions=one.completions[:2]) for one in ranked.values()]
    if student.has_human_teacher:
        asked = [Judgement(pair, Unjudged()) for pair in pairs]
    else:
        projection.run_prompts["teach"] = student.max_comparisons
        with projection.measuring("teach", len(pairs) or 1):
            asked = judge_rollouts(student.teacher, pairs)
    shown = {} if student.labelled else {one.rollout.prompt.place: one for one in asked}
    return [shown.get(one.rollout.prompt.place, one) for one in judgements]


def _try_suites(sampler: BaseSampler, inputs: Inputs, cfg: DataKeys, projection: Projection) -> Iterator[str]:
    """Has each suite's judge compare two samples of a few prompts, and yields what went wrong."""
    # A judge is not asked about equal texts, which greedy samples would be.
    two = {"num_samples": 2, "temperature": cfg.sampling.temperature, "top_k": cfg.sampling.top_k}
    for name, suite in inputs.split.suites.items():
        batch = PromptBatch.collate(suite.held_out[:EVALUATED], sampler.tokenizer.pad_id)
        with sampler.using(cfg.suite_sampling(name).model_copy(update=two)):
            rollouts = sampler.sample(batch, (cfg.seed, 0))
        verdicts = projection.measure_suite(name, inputs.suite_judges[name], rollouts) if rollouts else []
        if verdicts and all(verdict.outcome == "abstain" for verdict in verdicts):
            yield f"eval.suites.{name}.judge: gave no verdict on the suite's first {len(rollouts)} prompts."


def _first_steps(split: PromptSplit, cfg: DataKeys, count: int) -> Iterator[tuple[int, Sequence[Prompt]]]:
    """Yields one rank's steps until `count` prompts are drawn, even past `max_steps`, but none twice."""
    one_epoch = cfg.model_copy(
        update={"epochs": 1, "max_steps": len(split.train_rows), "max_steps_per_epoch": None}
    )
    for step, batches in PromptLoader(split, one_epoch, 0, 1, Position()):
        if prompts := next(batches).prompts[:count]:
            yield step, prompts
        if not (count := count - len(prompts)):
            return


@torch.no_grad()
def _training_seconds(
    model: LanguageModel, judgements: list[Judgement], cfg: MachineKeys, has_reference: bool
) -> float:
    """Estimates training time per prompt from a forward pass. A backward pass costs two, or one with LoRA."""
    pairs = [
        Pair(j.rollout.prompt.token_ids, j.chosen, j.rejected) for j in judgements[: min(cfg.batch_size, 4)]
    ]
    batch, start = PairBatch.collate(pairs, model.device), time.perf_counter()
    model(batch.scoring).sum().item()
    passes = has_reference + 1 + (1 if cfg.lora else 2) + cfg.enable_activation_checkpointing
    trained = sum(
        one.verdict.outcome == "pair" or isinstance(one.verdict, Unjudged) for one in judgements
    ) / len(judgements)
    return (time.perf_counter() - start) / len(pairs) * passes * trained


def _folder_errors(cfg: OnlineConfig) -> Iterator[str]:
    try:
        RunFolder(cfg.output_dir).check_usable(cfg)
    except InputError as error:
        yield str(error)


def advise(judgements: Sequence[Judgement]) -> list[str]:
    """Returns advice for each part of a mixture, since one part's ties may hide behind another's pairs."""
    parts = by_part(judgements) or {"": judgements}
    return [f"{part}: {text}" if part else text for part, own in parts.items() for text in _advice(own)]


def _advice(judgements: Sequence[Judgement]) -> Iterator[str]:
    if (metrics := judging_metrics(judgements))["tie_rate"] is None:
        return
    rate = mean_rates([metrics])
    constant = list(_constant_rewards(judgements))
    if (lost := rate["tie"] + rate["abstain"]) >= MANY_TIES:
        share = "All prompts" if lost == 1 else f"{lost:.0%} of prompts"
        fate = (
            "tie" if not rate["abstain"] else "get no verdict" if not rate["tie"] else "tie or get no verdict"
        )
        outcome = "nothing would be trained" if lost == 1 else "most samples would be wasted"
        yield f"{share} {fate}, so {outcome}. {' '.join(constant) or likely_cause(rate)}"
    else:
        yield from constant
    if rate["truncated"] >= MANY_CUT_OFF:
        in_part = " within this part" if judgements[0].rollout.prompt.part else ""
        yield (
            f"{rate['truncated']:.0%} of the samples are cut off. Raise sampling.max_new_tokens"
            f"{in_part}, ask for shorter answers, or set sampling.stop_strings."
        )


def _constant_rewards(judgements: Sequence[Judgement]) -> Iterator[str]:
    values: dict[str, set[float | None]] = defaultdict(set)
    for judgement in judgements:
        for name, own in judgement.verdict.rewards.items():
            values[name].update(own)
    answers = [
        answer for judgement in judgements for answer in judgement.verdict.extra.get("answer_parsed", ())
    ]
    for name, (value, *others) in values.items():
        if others or is_criterion(name, values):  # a criterion may well hold for all, or for none
            continue
        finding = f'The reward "{name}" gave {value} to every sample'
        if value is None:
            yield f"{finding}. Check the columns that it reads."
        elif value > 0:
            yield f"{finding}. Harder prompts would let it tell samples apart."
        elif answers and answers.count(None) > len(answers) / 2:
            yield (
                f"{finding}: {answers.count(None)} of {len(answers)} have no final answer that it can read, "
                r"such as \boxed{12}. Show the model a worked example in dataset.examples."
            )
        else:
            yield (
                f"{finding}. If that means failure, show the model a worked example in dataset.examples, use "
                "easier prompts, or reward partial success."
            )
