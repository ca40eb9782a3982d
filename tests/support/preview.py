"""Calls the `preview` command on a run's config."""

import json

from omegaconf import OmegaConf

from torchtune_judges.cli import main


def preview(run, capsys, *words):
    OmegaConf.save(run.config, run.folder / "config.yaml")
    capsys.readouterr()
    main(["preview", "--config", str(run.folder / "config.yaml"), *words])
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in words else printed
