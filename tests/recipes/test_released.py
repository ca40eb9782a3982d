"""Users' copies of released recipes and configs. The files in the fixture must never be edited."""

import shutil

import pytest
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import OnlineDPORecipe

from tests.fakes import ByColumn
from tests.runs import RECIPE, ROOT, Run, assert_same_run

RELEASED = ROOT / "tests/fixtures/released_921b989"


def released_run(folder, model, config):
    """The released config as it is. Only the command line makes it small."""
    run = Run(folder, model)
    shutil.copytree(RELEASED, folder, dirs_exist_ok=True)
    keys = [f"pretrained={model}", "output_dir=out", "device=cpu", "max_steps=2", "eval.num_prompts=2"]
    keys += ["sampling.max_new_tokens=10", f"sampling.stop_tokens={list(range(3, 33))}"]
    run.config = OmegaConf.load(RELEASED / config)
    return run, keys


@pytest.mark.parametrize("processes", [None, 2])
def test_a_copy_of_the_released_recipe_trains_as_todays_does(tmp_path, model, processes):
    def train(name, recipe):
        run, keys = released_run(tmp_path / name, model, "smollm2_135m_length.yaml")
        keys += ["dtype=bf16", "export_dtype=fp32"] if processes else []
        return run.warm(*keys, recipe=recipe, processes=processes)

    copy = train("copy", "online_dpo_distributed.py")
    assert copy.metrics[0]["grad_norm"] > 0
    assert_same_run(copy, train("today", RECIPE))


def test_a_copy_of_the_released_grpo_fork_trains(tmp_path, model):
    run, keys = released_run(tmp_path, model, "grpo.yaml")
    # A tiny model gets no sum right, so it is rewarded for brevity.
    run.warm(*keys, "judge.rewards.correct.fn=tests.fakes.brevity", "kl_weight=0.1", recipe="grpo.py")
    assert [line["grad_norm"] > 0 for line in run.metrics] == [True, True]
    assert run.weights


def test_a_subclass_of_the_released_class_keeps_its_attributes_and_hooks(new_run):
    class Mine(OnlineDPORecipe):
        def set_up_without_weights(self):
            super().set_up_without_weights()
            assert not hasattr(self, "policy")
            self.judge = ByColumn()

        def load_weights(self):
            super().load_weights()
            self.run = self.examples = self.update = self.interruptible = "names that were free"
            self.evaluated = [self.sampler.engine.model.arch == self.policy.arch]

        def evaluate_if_due(self):
            self.evaluated.append(self.progress.position.step)

        def finish(self):
            assert self.evaluated == [True, 0, 1, 2, 3]
            super().finish()

    assert_same_run(
        new_run().train(Mine), new_run("plain", judge={"_component_": "tests.fakes.ByColumn"}).train()
    )
