"""A run that saves at every step, and the folder that a crash leaves of it."""

import shutil

SCHEDULE = {"_component_": "torchtune.training.get_cosine_schedule_with_warmup", "num_warmup_steps": 2}
# 10 prompts to train on: with 4 a step, an epoch ends at step 3.
KEYS = {
    "rows": [{"prompt": f"Q{i}"} for i in range(12)],
    "judge": {"_component_": "tests.fakes.Coin"},
    "lr_scheduler": SCHEDULE,
    "epochs": 2,
    "max_steps": None,
    "eval": {"num_prompts": 2, "every_n_steps": 2},
    "resume_from_checkpoint": True,
    "keep_last_n_checkpoints": None,
    "save_every_n_steps": 1,
}


def saved_steps(run):
    return sorted(
        path.name.removeprefix("step_").lstrip("0") for path in (run.output / "checkpoints").iterdir()
    )


def crashed_copy(whole, run, step):
    """Gives `run` the folder that a kill could leave: logs past the checkpoint, a torn line, half a save."""
    shutil.copytree(whole.output, run.output, ignore=shutil.ignore_patterns("final"))
    for path in (run.output / "checkpoints").iterdir():
        if int(path.name.removeprefix("step_")) > step:
            path.rename(path.with_name(f".{path.name}.partial"))
    with (run.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    return run
