"""An evaluation as text for the terminal."""

import textwrap

from torchtune_judges.reporting.run_folder import Line, RunFolder, read_lines

NUM_EXAMPLES = 3


def describe_change(folder: RunFolder, metrics: Line) -> str:
    """The evaluation in one line of metrics beside the starting model's, with a few examples."""
    before, after = (list(read_lines(folder.samples(step))) for step in (0, metrics["step"]))
    text = [f"{f'On {len(after)} held-out prompts':<38}{'before':>9}{'after':>9}{'change':>9}"]
    for key, old in metrics.items():
        name = key.removeprefix("eval/start/")
        if name != key and old is not None and (new := metrics[f"eval/{name}"]) is not None:
            change = (
                f"{new / old - 1:+.0%}" if name.startswith("completion_") and old else f"{new - old:+.2f}"
            )
            text.append(f"  {name:<36}{old:>9.2f}{new:>9.2f}{change:>9}")
    for key, rate in metrics.items():
        if key.startswith("eval/") and key.endswith("win_rate") and rate is not None:
            interval = f"95% interval {metrics[f'{key}_low']:.0%} to {metrics[f'{key}_high']:.0%}"
            text.append(f"  {key.removeprefix('eval/'):<45}{rate:>9.0%}   {interval}")
    for old, new in list(zip(before, after, strict=True))[:NUM_EXAMPLES]:
        text.append("")
        for label, value in (("prompt", old["prompt"]), ("before", old["text"]), ("after", new["text"])):
            printable = "".join(character if character.isprintable() else " " for character in value)
            text.append(f"{label:>8}: {textwrap.shorten(printable, 300)}")
    return "\n".join(text)
