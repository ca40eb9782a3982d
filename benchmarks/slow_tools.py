"""How much longer 32 episodes take when each tool call sleeps a second. The model is random and tiny."""

import tempfile
import time
from pathlib import Path

from tests.agents import tool_that, write_agent
from tests.support.episodes import Stage

TURNS = 4


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), {}
        model, keys = write_agent(folder / "model"), {"tools": ["tests.agents.double"], "max_turns": TURNS}
        for sleep in (0, 0, 1):  # the first warms up
            tool = tool_that(lambda number, sleep=sleep: time.sleep(sleep))
            stage = Stage(model, folder, keys, rows=16, tool=tool, max_new_tokens=64)
            start = time.perf_counter()
            episodes = [completion.episode for _, completion in stage.play()]
            seconds[sleep] = time.perf_counter() - start
    calls = sum(message.get("name") == "double" for one in episodes for message in one.messages)
    longer = (seconds[1] - seconds[0]) / (max(one.num_turns for one in episodes) - 1)
    print(f"{len(episodes)} episodes, {calls} calls: {seconds[0]:.2f} s, or {seconds[1]:.2f} s if they sleep")
    print(f"That is {longer:.2f} s more for each turn that runs tools.")


if __name__ == "__main__":
    main()
