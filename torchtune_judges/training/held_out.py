"""Finds prompts that a finished run was not trained on, to evaluate it later."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data import PromptDataset, split_prompts
from torchtune_judges.errors import InputError
from torchtune_judges.ownership import stored_identity
from torchtune_judges.records import Message, Prompt
from torchtune_judges.run_folder import RunFolder, read_lines
from torchtune_judges.training.identity import has_the_same_rows

log = logging.getLogger(__name__)


def evaluation_seed(cfg: DataKeys, runs: Sequence[Path]) -> int:
    """That of the first run in these folders, so that its evaluations are repeated."""
    return next((identity["seed"] for identity in map(stored_identity, runs) if identity), cfg.seed)


def unseen_prompts(dataset: PromptDataset, cfg: DataKeys, context: int, runs: Sequence[Path]) -> list[Prompt]:
    """On a run's own data, those that it held out. In any case none that is in the log of one of `runs`."""
    wanted, seed = cfg.eval.num_prompts, cfg.seed
    identities = {run: identity for run in runs if (identity := stored_identity(run))}
    own = next((run for run, identity in identities.items() if has_the_same_rows(identity, dataset)), None)
    if own is not None:
        held_out, seed = identities[own]["eval.num_prompts"], identities[own]["seed"]
        if wanted > held_out:
            raise InputError(
                f"eval.num_prompts: is {wanted}, but the run in {own} held only {held_out} of these "
                "prompts out of training. Ask for no more, or set eval.dataset.source to other prompts."
            )
    prompts = split_prompts(dataset, wanted, seed, context, cfg.eval_sampling.max_new_tokens).held_out

    seen = {_turns(line["conversation"]) for run in identities for line in read_lines(RunFolder(run).pairs)}
    unseen = [prompt for prompt in prompts if _turns(prompt.messages) not in seen]
    if not unseen:
        raise InputError(
            "dataset: the model was trained on all the prompts drawn. Set dataset.source to others."
        )
    if len(unseen) < len(prompts):
        log.warning(f"Left out {len(prompts) - len(unseen)} prompts that the model was trained on.")
    return unseen


def _turns(messages: Sequence[Message]) -> tuple[str, ...]:
    """The user's, since another system prompt does not make a prompt new."""
    return tuple(message["content"] for message in messages if message["role"] == "user")
