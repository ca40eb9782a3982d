"""Plays episodes with a sampler alone."""

import torch

from tests.support.parity import load
from tests.tiny import CPU, EOS
from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.blocks import EnvironmentConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.data import PromptBatch, build_dataset
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.models import open_pretrained
from torchtune_judges.sampling.local.sampler import LocalSampler

EVERYTHING = {
    "tools": ["tests.agents.double"],
    "factory": "tests.agents.Tally",
    "user": "tests.agents.follow_up",
}


class Stage:
    """A sampler with its prompts. `tool` takes the place of `double`."""

    def __init__(self, folder, tmp_path, environment, rows=5, tool=None, scheduling=None, **sampling):
        self.source = source = open_pretrained(str(folder))
        spec = EnvironmentSpec(EnvironmentConfig(**environment))
        spec.tools |= {"double": tool} if tool else {}
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(f'{{"prompt": "Q{"?" * (i % 7)}{i}", "goal": {i}}}\n' for i in range(rows)))
        block = {"_component_": "torchtune_judges.data.prompt_dataset", "source": str(path)}
        dataset = build_dataset(block, RunTokenizer(source.tokenizer, environments=ByPart(spec)), {})
        self.batch, self.model = PromptBatch.collate(list(dataset), EOS), load(source)
        self.episodes = EpisodeSetup(spec, source.tokenizer, source.arch.max_length)
        cfg = SamplingConfig(**{"max_new_tokens": 24} | sampling)
        self.sampler = LocalSampler(
            source.arch,
            source.tokenizer,
            cfg,
            CPU,
            torch.float32,
            scheduling=scheduling,
            episodes=ByPart(self.episodes),
        )
        self.sampler.load_weights(self.model)

    def play(self):
        rollouts = self.sampler.sample(self.batch, (0, 1))
        return [(rollout.prompt, completion) for rollout in rollouts for completion in rollout.completions]
