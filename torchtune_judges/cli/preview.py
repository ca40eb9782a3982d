"""`torchtune-judges preview`: shows what a run would sample, and how its judge would answer."""

import json
import re
import sys
import textwrap
from contextlib import redirect_stdout
from typing import Any

from torchtune_judges.config import Config
from torchtune_judges.config.loading import load_config, with_overrides
from torchtune_judges.errors import logging_to_stderr, printable
from torchtune_judges.hosted.usage import METRICS, describe_usage
from torchtune_judges.judges import Judgement
from torchtune_judges.redaction import redact, redact_all
from torchtune_judges.reporting.reasons import reasons_in

NUM_SHOWN = 4
ENDINGS = {"stop": [], "length": ["cut off"], "turns": ["out of turns"], "context": ["out of context"]}


def run_preview(config: str, overrides: list[str], as_json: bool, num_prompts: int, processes: int) -> None:
    with redirect_stdout(sys.stderr), logging_to_stderr():  # a judge's own prints must not spoil the JSON
        result = preview(load_config(with_overrides(config, overrides), Config), num_prompts, processes)
    result = redact_all(result)
    print(
        json.dumps(result, indent=2, default=lambda value: redact(str(value)))
        if as_json
        else printable(describe(result))
    )


def preview(cfg: Config, num_prompts: int, processes: int) -> dict[str, Any]:
    # Imported here, so that an error in the config is reported before torch loads.
    from torchtune_judges.checkpoint.dtype import with_run_dtype
    from torchtune_judges.cli.dry_run import advise, dry_run
    from torchtune_judges.losses import build_loss
    from torchtune_judges.processes.launch import single_world
    from torchtune_judges.reporting.pair_log import step_metrics

    with single_world(cfg) as world:
        world = with_run_dtype(cfg, world)
        found = dry_run(cfg, world, num_prompts, processes, build_loss(cfg.loss).needs_reference)
    prompts = [judgement.rollout.prompt for judgement in found.judgements]
    validation = found.split.validation
    return {
        "model": found.model,
        "files": dict(found.split.dataset.rows_by_file),
        "validation_files": dict(validation.rows_by_file) if validation else {},
        "num_train_rows": len(found.split.train_rows),
        "num_held_out": len(found.split.held_out),
        "suites": {name: len(suite.held_out) for name, suite in found.split.suites.items()},
        "rendered_prompt": prompts[0].rendered,
        "rendered_prompts": {prompt.part: prompt.rendered for prompt in reversed(prompts) if prompt.part},
        **step_metrics(found.judgements),
        "num_steps": found.num_steps,
        "prompts_per_step": found.step_prompts,
        "num_processes": processes,
        "memory_gib": found.peak_bytes / 2**30,
        "device_memory_gib": found.capacity_bytes / 2**30,
        "estimated_seconds": found.seconds,
        "estimate_lacks": found.seconds_lack,
        **found.paid,
        **{key.replace("judge/", "estimated_"): value for key, value in found.projected.items()},
        "advice": found.errors + advise(found.judgements),
        "examples": [_example(judgement) for judgement in found.judgements],
    }


def _example(judgement: Judgement) -> dict[str, Any]:
    prompt, verdict = judgement.rollout.prompt, judgement.verdict
    roles = (
        dict(zip(judgement.verdict.order, ("chosen", "rejected"), strict=True))
        if verdict.outcome == "pair"
        else {}
    )
    samples = [
        {
            "text": completion.text,
            "role": roles.get(index),
            "tokens": len(completion.token_ids),
            "finish_reason": completion.finish_reason,
            "score": verdict.scores[index] if verdict.scores else None,
            "rewards": {name: values[index] for name, values in verdict.rewards.items()},
            "extra": {name: values[index] for name, values in verdict.extra.items()},
            **({"messages": completion.episode.messages} if completion.episode else {}),
        }
        for index, completion in enumerate(judgement.rollout.completions)
    ]
    return {
        "prompt": prompt.text,
        "origin": prompt.origin,
        "part": prompt.part,
        "outcome": verdict.outcome,
        "samples": samples,
    }


def describe(result: dict[str, Any]) -> str:
    files = [f"{name}: {count:,} rows" for name, count in result["files"].items()]
    files += [f"{name}: {count:,} rows to evaluate on" for name, count in result["validation_files"].items()]
    files += [f"the suite {name}: {count:,} rows to evaluate on" for name, count in result["suites"].items()]
    sections = {"Data": "\n".join(files)}
    for part, text in (result["rendered_prompts"] or {"": result["rendered_prompt"]}).items():
        sections[f"A prompt{part and f' of {part}'}, as the model gets it"] = text
    sections["Samples"] = "\n\n".join(map(_describe_example, _varied(result["examples"])))
    parts = ["", *(f"{part}/" for part in sorted(result["rendered_prompts"]))]
    sections[f"The judge, on {result['num_prompts']} prompts"] = "\n".join(
        _rates(result, part) for part in parts
    )
    sections["The run"] = (
        f"{result['num_steps']:,} steps of up to {result['prompts_per_step']:,} prompts, from "
        f"{result['num_train_rows']:,} rows, with {result['num_held_out']:,} prompts to evaluate on\n"
        f"about {result['memory_gib']:.1f} of {result['device_memory_gib']:.1f} GiB a process, with "
        f"--nproc_per_node {result['num_processes']}\n"
        f"very roughly {_duration(result['estimated_seconds'])}"
        + (result["estimate_lacks"] and f", without {result['estimate_lacks']}")
    )
    if "judge/requests" in result:
        projected = {key: result[key.replace("judge/", "estimated_")] for key in METRICS}
        sections["The run"] += (
            f"\nabout {describe_usage(projected)}\nthis preview took {describe_usage(result)}"
        )
    advice = [textwrap.fill(text, 110) for text in result["advice"]]
    sections["What to change"] = "\n".join(advice) or "Nothing stands out."
    return "\n\n".join(f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items())


def _varied(examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Picks the examples to show, starting with one of each part and outcome."""
    firsts = list({(one["part"], one["outcome"]): one for one in reversed(examples)}.values())[::-1]
    return [*firsts, *(one for one in examples if one not in firsts)][: max(NUM_SHOWN, len(firsts))]


def _describe_example(example: dict[str, Any]) -> str:
    lines = [f"{_short(example['prompt'])}  [{example['origin']}: {example['outcome']}]"]
    for sample in example["samples"][:8]:
        scores = sample["rewards"] or ({} if sample["score"] is None else {"score": sample["score"]})
        notes = [f"{name} {'none' if value is None else f'{value:.3g}'}" for name, value in scores.items()]
        notes += [f"{sample['tokens']} tokens", *ENDINGS[sample["finish_reason"]]]
        # In a transcript, only a new speaker starts a line without an indent.
        turns = re.split(r"\n(?! )", sample["text"]) if "messages" in sample else [sample["text"]]
        text = f"\n{' ' * 12}".join(map(_short, turns))
        lines.append(f"{sample['role'] or 'sample':>10}: {text}  ({', '.join(notes)})")
        if sample["role"] or len(example["samples"]) == 2:
            lines += [f"{' ' * 12}{title}: {_short(reason)}" for title, reason in reasons_in(sample["extra"])]
    return "\n".join(lines)


def _rates(result: dict[str, Any], part: str) -> str:
    names = {"tie_rate": "tie", "abstain_rate": "get no verdict", "truncated_rate": "of samples are cut off"}
    rates = [
        f"{result[part + key]:.0%} {name}" for key, name in names.items() if result[part + key] is not None
    ]
    rewards = {
        key: value for key, value in result.items() if key.startswith(f"{part}rewards/") and value is not None
    }
    means = [f"{key.removeprefix(f'{part}rewards/')} averages {value:.3g}" for key, value in rewards.items()]
    return part.replace("/", ": ") + ", ".join(rates + means)


def _short(text: str) -> str:
    text = text.replace("\n", r"\n")
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-75:]}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
