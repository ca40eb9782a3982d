"""Finds prompts that a finished run was not trained on, to evaluate it later."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_judges.checkpoint.fingerprint import has_the_same_rows
from torchtune_judges.config.parts import ByPart
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data import PromptDataset
from torchtune_judges.data.dataset import RunTokenizer, build_dataset
from torchtune_judges.data.eval_blocks import suite_block, validation_block
from torchtune_judges.data.reading_rules import rules_for_evaluation
from torchtune_judges.data.separation import keys_of, occur_among
from torchtune_judges.data.splits import (
    PromptSplit,
    split_prompts,
    split_seed,
    stored_split_seed,
    suite_split,
    validation_split,
)
from torchtune_judges.environments.spec import EnvironmentSpec
from torchtune_judges.errors import InputError
from torchtune_judges.judges.adapter import Judge
from torchtune_judges.models.source import ModelSource
from torchtune_judges.records import Message, Prompt
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder, read_lines

log = logging.getLogger(__name__)


def evaluation_seed(cfg: DataKeys, runs: Sequence[Path]) -> int:
    """Returns the seed of the first run in these folders, to reproduce its evaluations, or `cfg.seed`."""
    return _first_fingerprint(runs).get(Key.SEED, cfg.seed)


def _first_fingerprint(runs: Sequence[Path]) -> dict[str, Any]:
    return next(filter(None, map(stored_fingerprint, runs)), {})


def choose_prompts(
    model: ModelSource,
    baseline: ModelSource,
    cfg: DataKeys,
    judges: Mapping[str, Judge],
    runs: Sequence[Path],
    environments: ByPart[EnvironmentSpec],
) -> tuple[dict[str, list[Prompt]], dict[str, list[Prompt]]]:
    """Returns the same unseen rows for each model, rendered by its own tokenizer and chat template.

    They and `judges` are by the suite's name, which is "" for the held-out prompts.
    """
    rules, seed = rules_for_evaluation(runs, cfg.dataset), split_seed(cfg, _first_fingerprint(runs))
    tokenizer, baseline_tokenizer = (
        RunTokenizer(one.tokenizer, rules, environments) for one in (model, baseline)
    )
    context = min(model.arch.max_length, baseline.arch.max_length)
    prompts: dict[str, list[Prompt]] = {}
    baseline_prompts: dict[str, list[Prompt]] = {}
    for suite, judge in judges.items():
        columns = judge.required_columns
        if not suite and cfg.eval.num_prompts == 0:
            prompts[suite] = baseline_prompts[suite] = []
            continue
        if suite:
            key, block = f"eval.suites.{suite}.dataset", suite_block(cfg, suite)
            split = suite_split(cfg, suite, baseline_tokenizer, context, columns, seed)
        elif cfg.eval.dataset is None:
            key, block = "dataset", cfg.dataset
            split = held_out_split(build_dataset(block, baseline_tokenizer, columns), cfg, context, runs)
        else:
            key, block = "eval.dataset", validation_block(cfg)
            split = validation_split(cfg, baseline_tokenizer, context, columns, seed)
        baseline_prompts[suite] = unseen_prompts(split, key, cfg, runs)
        dataset = build_dataset(block, tokenizer, columns)
        prompts[suite] = [dataset[prompt.row] for prompt in baseline_prompts[suite]]
    return prompts, baseline_prompts


def held_out_split(dataset: PromptDataset, cfg: DataKeys, context: int, runs: Sequence[Path]) -> PromptSplit:
    """Splits off held-out prompts. On the data of one of the `runs`, it reproduces that run's split."""
    wanted, seed = cfg.eval.num_prompts or 0, split_seed(cfg, {})
    fingerprints = {run: fingerprint for run in runs if (fingerprint := stored_fingerprint(run))}
    own = next(
        (run for run, fingerprint in fingerprints.items() if has_the_same_rows(fingerprint, dataset)), None
    )
    if own is not None:
        held_out, seed = fingerprints[own][Key.NUM_HELD_OUT], stored_split_seed(fingerprints[own])
        if cfg.eval.split_seed not in (None, seed):
            raise InputError(
                f"eval.split_seed: the run in {own} held prompts out by {seed}, and saw the others."
            )
        if wanted > held_out:
            raise InputError(
                f"eval.num_prompts: is {wanted}, but the run in {own} held only {held_out} of these "
                "prompts out of training. Ask for no more, or set eval.dataset.source to other prompts."
            )
    return split_prompts(dataset, wanted, seed, context, [cfg.eval_sampling])


def unseen_prompts(split: PromptSplit, key: str, cfg: DataKeys, runs: Sequence[Path]) -> list[Prompt]:
    """Returns the split's held-out prompts, except any that one of the `runs` has trained on."""
    prompts = split.held_out
    keys = keys_of(split.dataset)[[prompt.row for prompt in prompts]]
    is_seen = np.zeros(len(prompts), dtype=bool)
    for folder in map(RunFolder, dict.fromkeys(runs)):
        if not (fingerprint := stored_fingerprint(folder.path)):
            continue
        if Key.TRAINS_ON in fingerprint:
            is_seen |= occur_among(keys, np.load(folder.row_keys), cfg.columns_matter)
        elif folder.row_keys.exists():
            trained = np.load(folder.row_keys)[sorted({line["row"] for line in read_lines(folder.pairs)})]
            is_seen |= occur_among(keys, trained, cfg.columns_matter)
        else:
            is_seen |= _seen_before_format_4(split, folder, cfg.columns_matter)
    if is_seen.all():
        raise InputError(
            f"{key}: the model was trained on all the prompts drawn. Set {key}.source to others."
        )
    if is_seen.any():
        log.warning(f"Left out {is_seen.sum()} prompts of {key} that the model was trained on.")
    return [prompt for prompt, seen in zip(prompts, is_seen, strict=True) if not seen]


def _seen_before_format_4(split: PromptSplit, folder: RunFolder, columns_matter: bool) -> np.ndarray:
    """Marks the prompts seen by a run that stored no row keys: by row on its own dataset, else by text."""
    lines = [(line["row"], _turns(line["conversation"])) for line in read_lines(folder.pairs)]
    if has_the_same_rows(stored_fingerprint(folder.path), split.dataset):
        keys, rows = keys_of(split.dataset), [prompt.row for prompt in split.held_out]
        return occur_among(keys[rows], keys[[row for row, _ in lines]], columns_matter)
    seen = {turns for _, turns in lines}
    return np.array([not columns_matter and _turns(prompt.messages) in seen for prompt in split.held_out])


def _turns(messages: Sequence[Message]) -> tuple[str, ...]:
    """Returns the user's turns only, since another system prompt does not make a prompt new."""
    return tuple(message["content"] for message in messages if message["role"] == "user")
