"""Tests this machine before a run: kernels, collectives, sharding, resuming, memory and speed.

It downloads nothing, and exits with status 1 if a check fails. Under `tune run`, pass `--config none`.

    torchtune-judges selfcheck --nproc_per_node 8
"""

from torchtune_judges.recipes.online_dpo_distributed import Recipe

from torchtune_judges.cli.selfcheck import checks
from torchtune_judges.cli.selfcheck.bench import SelfcheckConfig, Table, open_bench
from torchtune_judges.errors import RunError
from torchtune_judges.processes import World, launch

CHECKS = {
    "kernels": checks.kernels,
    "collectives": checks.collectives,
    "graph capture": checks.graph_capture,
    "sharded step": checks.sharded_step,
    "weight sync": checks.weight_sync,
    "save and resume": checks.save_and_resume,
    "memory and speed": checks.memory_and_speed,
    "reserved memory": checks.reserved_memory,
}


def main(cfg: SelfcheckConfig, world: World) -> None:
    table = Table(world)
    with open_bench(cfg, world, Recipe) as bench:
        for name, check in CHECKS.items():
            table.run(name, check(bench))
    table.close()
    if table.failed:
        raise RunError(f"These checks failed: {', '.join(table.failed)}.")


if __name__ == "__main__":
    launch(main, SelfcheckConfig)
