"""Tools, environments and users for tests, and a random model that calls them."""

import asyncio
import json
import threading
import time

from transformers import AutoTokenizer, GenerationConfig

from tests.support.families import write_family
from tests.tiny import EOS, FAMILIES, VOCAB, write_model

HERMES = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t.function.name }} {% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def call_text(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [call_text(name, number=n) for name in ("double", "add") for n in range(40)]
CALLS += [call_text("absent"), "<tool_call>{", "<tool_response>", "</tool_response>"]
STOPS = [f"<|stop{n}|>" for n in range(80)]


def write_agent(folder, family="llama", **overrides):
    """Each of `CALLS` is one token, so a random model makes many calls."""
    size = VOCAB + len(CALLS) + len(STOPS)
    (write_model if family in FAMILIES else write_family)(folder, family, vocab_size=size, **overrides)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=HERMES)
    tokenizer.add_tokens(CALLS)
    tokenizer.add_tokens(STOPS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=[EOS, *tokenizer.convert_tokens_to_ids(STOPS)]).save_pretrained(folder)
    return folder


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    if number == 13:
        raise ValueError("unlucky")
    return 2 * number


def tool_that(act):
    """A tool called `double`, which calls `act` with its number."""

    def tool(number: int) -> str:
        return act(number)

    tool.__name__, tool.__doc__ = double.__name__, double.__doc__
    return tool


def jittery(seconds):
    """It answers in no fixed order."""
    return tool_that(lambda number: time.sleep(time.perf_counter_ns() % 97 / 97 * seconds) or double(number))


def follow_up(messages):
    return None if len(messages) > 5 else "And " + "then" * (len(messages[-1]["content"]) % 5) + "?"


class Tally:
    """An environment as TRL's GRPO trainer takes it."""

    def __init__(self):
        self.lock = threading.Lock()  # which cannot be pickled

    def reset(self, goal, **kwargs):
        self.goal, self.total = goal, 0
        return f" Reach {goal}."

    def add(self, number: int) -> int:
        """Adds to the total.

        Args:
            number: Any.
        """
        self.total += number
        return self.total

    def get_reward(self):
        return -abs(self.total - self.goal)


class Tracked(Tally):
    made = []  # noqa: RUF012

    def __init__(self, fail_in=None):
        self.closings, self.fail_in = 0, fail_in
        self.made.append(self)

    async def reset(self, goal, prompt):
        await asyncio.sleep(0)
        if self.fail_in == prompt:
            raise KeyError("no such level")
        return super().reset(goal) + "!" * (self.made.index(self) % 3)

    def close(self):
        self.closings += 1


def totals(environments, **kwargs):
    return [environment.total % 7 for environment in environments]
