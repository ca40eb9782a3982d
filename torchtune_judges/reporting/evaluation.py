"""Samples the held-out prompts, and compares the samples with the starting model's."""

import textwrap
from collections.abc import Sequence

from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import BatchJudge, judge_rollouts
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.reporting.pair_log import mean
from torchtune_judges.reporting.run_folder import Line, RunFolder, read_lines, write_lines
from torchtune_judges.sampling import Sampler
from torchtune_judges.world import World

NUM_EXAMPLES = 3


class Evaluator:
    """Every process must call its methods. They use the weights that the sampler holds."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        sampler: Sampler,
        judge: BatchJudge,
        folder: RunFolder,
        world: World,
        seed: int,
    ) -> None:
        self.prompts = prompts[world.rank :: world.size]
        self.sampler = sampler
        self.judge = judge
        self.folder = folder
        self.world = world
        self.seed = seed
        self.start: list[Completion] = []

    def _sample(self, step: int) -> list[Completion]:
        batch = PromptBatch.collate(self.prompts, self.sampler.tokenizer.pad_id)
        # The last number keeps these draws apart from those of training.
        return [r.completions[0] for r in self.sampler.sample(batch, (self.seed, step, 1), num_samples=1)]

    def _write(self, step: int, completions: Sequence[Completion]) -> list[Line]:
        lines: list[Line] = [
            {
                "row": p.row,
                "prompt": p.text,
                "text": c.text,
                "token_ids": c.token_ids,
                "finish_reason": c.finish_reason,
            }
            for p, c in zip(self.prompts, completions, strict=True)
        ]
        lines = sorted(self.world.gather_lists(lines), key=lambda line: line["row"])
        if self.world.is_main:
            write_lines(self.folder.samples(step), lines, mode="w")
        return lines

    def sample_start(self) -> None:
        """Samples the starting model, which all later samples are compared with."""
        self.start = self._sample(0)
        self._write(0, self.start)

    def evaluate(self, step: int) -> dict[str, float | None]:
        """The `eval/` metrics: each one for the model now, and under `eval/start/` for the starting model."""
        now = self._sample(step)
        self._write(step, now)
        metrics = {}
        for prefix, completions in (("eval/", now), ("eval/start/", self.start)):
            everyone = self.world.gather_lists(completions)
            metrics[f"{prefix}completion_tokens"] = mean([len(c.token_ids) for c in everyone])
            metrics[f"{prefix}completion_characters"] = mean([len(c.text) for c in everyone])
            metrics[f"{prefix}truncated_rate"] = mean([c.finish_reason == "length" for c in everyone])
        rollouts = [
            Rollout(prompt, (new, old))
            for prompt, new, old in zip(self.prompts, now, self.start, strict=True)
        ]
        verdicts = self.world.gather_lists(
            [judgement.verdict for judgement in judge_rollouts(self.judge, rollouts)]
        )
        for name in verdicts[0].rewards:
            for side, prefix in enumerate(("eval/", "eval/start/")):
                values = [verdict.rewards[name][side] for verdict in verdicts]
                metrics[f"{prefix}rewards/{name}"] = mean([value for value in values if value is not None])
        return metrics


def describe_change(folder: RunFolder) -> str:
    """The run's last evaluation beside the starting model's, with a few examples."""
    metrics = [line for line in read_lines(folder.metrics) if "eval/completion_tokens" in line][-1]
    before, after = (list(read_lines(folder.samples(step))) for step in (0, metrics["step"]))
    text = [f"{f'On {len(after)} held-out prompts':<32}{'before':>9}{'after':>9}{'change':>9}"]
    for key, old in metrics.items():
        name = key.removeprefix("eval/start/")
        if name != key and old is not None and (new := metrics[f"eval/{name}"]) is not None:
            change = (
                f"{new / old - 1:+.0%}" if name.startswith("completion_") and old else f"{new - old:+.2f}"
            )
            text.append(f"  {name:<30}{old:>9.2f}{new:>9.2f}{change:>9}")
    for old, new in list(zip(before, after, strict=True))[:NUM_EXAMPLES]:
        text.append("")
        for label, value in (("prompt", old["prompt"]), ("before", old["text"]), ("after", new["text"])):
            printable = "".join(character if character.isprintable() else " " for character in value)
            text.append(f"{label:>8}: {textwrap.shorten(printable, 300)}")
    return "\n".join(text)
