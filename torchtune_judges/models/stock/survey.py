"""Finds out how a transformers model can be run, by comparing our passes with its own plain one.

This happens on stand-in weights in fp32, so it needs no download, and a difference shows above the rounding.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.errors import InputError
from torchtune_judges.models.family import Attention
from torchtune_judges.models.logprobs import Scaling
from torchtune_judges.models.stock.architecture import StockArchitecture
from torchtune_judges.models.stock.footprint import measure
from torchtune_judges.models.stock.passes import Pass
from torchtune_judges.models.stock.stand_in import StandIn
from torchtune_judges.models.stock.trial import Trial

log = logging.getLogger(__name__)

TOLERANCE = 5e-4  # of the logits, as a share of the largest
RECURRENT_GPU_TOLERANCE = 1e-2  # the kernel packages for such layers multiply fp32 as TF32
SEEDS = (0, 1)  # rounding can send a token to another expert, but hardly twice


def survey(
    arch: StockArchitecture, device: torch.device, dtype: torch.dtype, warn: bool = True
) -> StockArchitecture:
    """The architecture with its fastest correct way of running, and with what that costs in `dtype`."""
    faults = []
    for is_packed in (True, False):
        try:
            found = _compared(replace(arch, is_packed=is_packed), device)
            found = measure(found, StandIn(found, device, dtype, SEEDS[0]))
        except Exception as error:  # the model's own code can raise anything
            cause = str(error).strip().partition("\n")[0]
            faults.append(cause if isinstance(error, InputError) else f"{type(error).__name__}: {cause}")
            continue
        if faults and warn:
            log.warning(
                f"WARNING: {arch.config.model_type} cannot share prompts or use our cache ({faults[0]}), "
                "so it runs more slowly, on padded rows."
            )
        return found
    raise InputError(f"on packed tokens, {faults[0]}; on padded rows, {faults[1]}")


@torch.no_grad()
def _compared(arch: StockArchitecture, device: torch.device) -> StockArchitecture:
    tolerance = RECURRENT_GPU_TOLERANCE if arch.has_mixers and device.type == "cuda" else TOLERANCE
    for seed in SEEDS:
        stand_in, trial = StandIn(arch, device, torch.float32, seed), Trial.draw(arch.vocab_size, seed)
        row, model, plain = trial.rows[0][None].to(device), stand_in.ours(arch), stand_in.plain(arch)
        model.arch = found = replace(arch, scaling=_scaling(plain, row), attention=_attention(model, row))
        errors = dict(_errors(model, plain, trial))
        if all(error <= tolerance for error in errors.values()):
            return found
    name = next(name for name, error in errors.items() if not error <= tolerance)
    raise InputError(f"its logits in {name} are off by {errors[name]:.1e}")


def _errors(model: Any, plain: Any, trial: Trial) -> Iterator[tuple[str, float]]:
    expected = torch.cat(
        [plain(input_ids=row[None].to(model.device), use_cache=False).logits[0] for row in trial.rows]
    )

    def error(hidden: Tensor, logits: Tensor) -> float:
        ours = model.head.scaling(nn.functional.linear(hidden, model.head.weight, model.head.bias))
        return float((ours - logits).abs().max() / expected.abs().max())

    yield "training", error(trial.packed(model), expected)
    hidden, places = trial.cached(model)
    yield "sampling", error(hidden, expected[places])


def _scaling(plain: Any, row: Tensor) -> Scaling:
    """Has the output layer return a tiny value and a huge one, and reads what the model makes of them."""
    tiny, huge = 2.0**-20, 2.0**40

    def plant(module: nn.Module, inputs: Any, logits: Tensor) -> None:
        logits[..., 0], logits[..., 1] = tiny, huge

    with plain.get_output_embeddings().register_forward_hook(plant):
        low, high = plain(input_ids=row[:, :1], use_cache=False).logits[0, 0, :2].tolist()
    factor = float(f"{low / tiny:.6g}")  # without the rounding of a cap's division and product
    return Scaling(factor, high if high < factor * huge / 2 else None)


def _attention(model: Any, row: Tensor) -> tuple[Attention, ...]:
    if not model.arch.is_packed:
        return ()
    current = Pass(attend=lambda layer, q, kv, sinks: q)
    model.run(current, row[:, :2], None, position_ids=torch.arange(2, device=row.device)[None])
    if not (current.seen or model.arch.has_mixers):
        raise InputError("its attention is its own")
    return tuple(shape for _, shape in current.seen.values())
