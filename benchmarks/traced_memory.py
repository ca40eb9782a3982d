"""Traces the peak memory of two steps with no GPU and no weights, and prints it beside the recipe's plan.

python -m benchmarks.traced_memory [--kernels torch] [SHAPE ...]
"""

import argparse
import itertools
from dataclasses import dataclass

from benchmarks.imagined import ImaginedRun
from benchmarks.launches import GPU_KERNELS
from benchmarks.workloads import SHAPES
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.config.blocks import EvalConfig, LoraConfig, ServerConfig
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.training.memory import GIB


@dataclass(frozen=True)
class Case:
    """32 pairs of up to 512 + 256 tokens, with AdamW."""

    shape: str
    processes: int
    checkpointing: bool
    uneven: bool
    kernels: str = "triton"
    lora: LoraConfig | None = None
    gib: float = 79.2
    servers: bool = False  # which then do the sampling


def planned_and_traced(case: Case) -> tuple[float, float] | None:
    """In GiB, or None if the plan refuses the run."""
    server = ServerConfig(urls=["http://server"]) if case.servers else None
    cfg = Config(
        output_dir="",
        dataset={},
        judge={},
        optimizer={"_component_": "torch.optim.AdamW"},
        batch_size=32,
        lora=case.lora,
        sampling=SamplingConfig(max_new_tokens=256, server=server),
        eval=EvalConfig(num_prompts=0),
        enable_activation_checkpointing=case.checkpointing,
    )
    kernels = GPU_KERNELS if case.kernels == "triton" else REFERENCE_KERNELS
    run = ImaginedRun(cfg, SHAPES[case.shape].arch, case.processes, case.gib, kernels=kernels)
    try:
        plan = run.plan()
    except InputError:
        return None
    return plan.peak_bytes / GIB, run.trace(2 * [case.uneven]).peak_bytes / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["qwen2.5-0.5b", "qwen2.5-1.5b", "llama3.2-3b", "llama3.1-8b", "qwen2.5-14b"]
    parser.add_argument("shapes", nargs="*", default=sizes)
    parser.add_argument("--kernels", choices=["triton", "torch"], default="triton")
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--lora", choices=["bf16", "nf4"], help="adapters of rank 16 on such a base")
    parser.add_argument("--gib", type=float, default=79.2, help="of each GPU")
    parser.add_argument("--servers", action="store_true", help="leave the sampling to servers")
    args = parser.parse_args()
    lora = LoraConfig(quantize_base=args.lora == "nf4") if args.lora else None
    for values in itertools.product(args.shapes, args.processes, (False, True), (False, True)):
        case = Case(*values, args.kernels, lora=lora, gib=args.gib, servers=args.servers)
        if result := planned_and_traced(case):
            planned, traced = result
            print(
                f"{case}: plan {planned:.2f} GiB, traced {traced:.2f}, {planned / traced - 1:+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
