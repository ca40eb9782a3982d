"""Judges that test configs name."""

import json
import os
import random
import signal
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook

from torchtune_judges import Verdict
from torchtune_judges.data import prompt_dataset
from torchtune_judges.models import linear


class ByColumn:
    """Gives the outcome in the row's `verdict` column. The smaller list of ids wins a pair."""

    def compare(self, rollouts):
        return [self.verdict(rollout) for rollout in rollouts]

    def verdict(self, rollout):
        outcome, (first, second) = rollout.prompt.columns.get("verdict", "pair"), rollout.completions
        return Verdict(outcome, int(second.token_ids < first.token_ids) if outcome == "pair" else None)


class WithOneDNN(ByColumn):
    """Makes its process treat a tiny model's matrix products as large ones."""

    def __init__(self):
        linear.LARGE_PRODUCT = 0


class NotesDtypes(ByColumn):
    """Leaves an empty file for each dtype that a projection computes in on its process."""

    def __init__(self, rank=0):
        def note(module, args, output):
            if isinstance(module, linear.Linear):
                Path(f"rank{rank}_{output.dtype}").touch()

        register_module_forward_hook(note)


def checked_length(prompts, rendered_prompts, completions, completion_ids, number, log_extra, **kwargs):
    """A reward that checks that each completion comes clean, beside its own prompt and row."""
    for prompt, rendered, [message], ids, n in zip(
        prompts, rendered_prompts, completions, completion_ids, number, strict=True
    ):
        assert prompt == f"Q{n}" and f"user\n{prompt}<|im_end|>" in rendered
        assert message["role"] == "assistant" and "<|" not in message["content"]
        assert 2 not in ids[:-1]
    lengths = [len(ids) for ids in completion_ids]
    log_extra("odd", [length % 2 == 1 for length in lengths])
    completion_ids[0].clear()  # training must not notice
    return lengths


def brevity(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]


class Counting:
    """A reward with state: each score depends on how many completions came before."""

    def __init__(self, fail_at_step=None, on_rank=0):
        self.seen = 0
        self.fail_at_step = fail_at_step if int(os.environ.get("RANK", 0)) == on_rank else None

    def __call__(self, completions, trainer_state, **kwargs):
        self.seen += len(completions)
        if trainer_state.global_step + 1 == self.fail_at_step:
            raise ValueError("the reward broke")
        return [(self.seen + 2 * i) ** 3 % 11 for i in range(len(completions))]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Scripted(ByColumn):
    """On one process, at its `call`-th batch, does something that a run must deal with."""

    def __init__(self, action, call=2, on_rank=0, rank=0):
        self.action, self.calls_left = action, call if rank == on_rank else -1

    def compare(self, rollouts):
        self.calls_left -= 1
        if self.calls_left == 0:
            Path("acted").write_text(str(time.time()))
            getattr(self, self.action)()
        elif self.calls_left == -3 and self.action in ("fail", "die"):
            time.sleep(200)  # the survivors are busy, so they cannot learn of it from a collective
        return super().compare(rollouts)

    def fail(self):
        raise KeyError("the judge " + "broke")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def terminate(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(200)

    def terminate_launcher(self):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(200)

    def ignore_termination(self):
        with suppress(BaseException):
            self.terminate_launcher()
        time.sleep(200)

    def dawdle(self):
        time.sleep(3)


class Coin:
    """Draws from the global generator."""

    def compare(self, rollouts):
        return [Verdict("pair", random.randrange(2)) for _ in rollouts]


class AlwaysFirst:
    def judge(self, prompt, candidates):
        print("noise on stdout")
        return 0


class TakesAnything(ByColumn):
    def __init__(self, **options):
        self.options = options


class BrokenLogger:
    def log_dict(self, values, step):
        if step == 2:
            raise ConnectionError("the logger broke")

    def log_config(self, config):
        pass

    def close(self):
        pass


def own_dataset(tokenizer, source):
    return prompt_dataset(tokenizer, source)


IS_SHORT = {
    "_component_": "torchtune_judges.RewardPairwiseJudge",
    "rewards": {"short": "tests.fakes.is_short"},
}


def is_short(completion_ids, **kwargs):
    return [float(len(ids) <= 4) for ids in completion_ids]


def by_step(completions, trainer_state, **kwargs):
    """A reward that is the same for all samples, and peaks at the evaluation of step 2."""
    return [[0, 5, 9, 1, 9, 7, 3][trainer_state.global_step]] * len(completions)


class Remembers:
    """Notes each prompt that it is asked about, and ties on all."""

    def __init__(self, column=None):
        self.required_columns, self.seen = {column: "the judge"} if column else {}, []

    def compare(self, rollouts):
        self.seen += [rollout.prompt.text for rollout in rollouts]
        return [Verdict("tie") for _ in rollouts]


class ChangesFewWeights(torch.optim.Optimizer):
    """As in bf16 at a small rate, a step changes few weights: one in `every`, by the sign of its gradient."""

    def __init__(self, params, lr, every=20):
        super().__init__(params, {"lr": lr, "every": every})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for parameter in group["params"]:
            weights, grad = (getattr(x, "_local_tensor", x).view(-1) for x in (parameter, parameter.grad))
            weights[:: group["every"]] -= group["lr"] * grad[:: group["every"]].sign()


class Slow(ByColumn):
    def __init__(self, seconds=0.4):
        self.seconds = seconds

    def compare(self, rollouts):
        time.sleep(self.seconds)
        return super().compare(rollouts)


def by_step_with(**options):
    return by_step


class MLFlowLogger(BrokenLogger):
    def __init__(self):
        self.names = set()

    def log_dict(self, values, step):
        self.names |= values.keys()


class HoldsModel(ByColumn):
    def __init__(self, path):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(path)


def wordy(completions, **kwargs):
    """Likes the letter e, and length much more."""
    return [0.2 * ("e" in one[0]["content"]) + 0.1 * len(one[0]["content"]) for one in completions]


class NotingLogger(BrokenLogger):
    def __init__(self):
        self.calls = []

    def log_dict(self, values, step):
        self.calls.append((step, values))


def sound_and_wordy(completion_ids, **kwargs):
    """Likes an even first token, and length."""
    return [(ids[0] % 2 == 0) + 0.3 * len(ids) for ids in completion_ids]


def by_step_with_gaps(completions, trainer_state, **kwargs):
    is_out = trainer_state.global_step in (3, 4)
    return [None] * len(completions) if is_out else by_step(completions, trainer_state)


def no_reward(completions, **kwargs):
    return [None] * len(completions)


class Teacher:
    """Prefers the longer answer, or tosses a coin. It notes each question in the file `asked`."""

    def __init__(self, asked, coin=False, fail_after=None, thread_safe=False):
        self.asked, self.coin, self.fail_after, self.thread_safe = Path(asked), coin, fail_after, thread_safe

    def judge(self, prompt, candidates):
        if self.asked.exists() and len(self.asked.read_text().splitlines()) == self.fail_after:
            raise RuntimeError("The teacher is away.")
        line = json.dumps([prompt, *candidates])
        with self.asked.open("a") as file:
            print(line, file=file)
        return zlib.crc32(line.encode()) % 2 if self.coin else int(len(candidates[1]) > len(candidates[0]))
