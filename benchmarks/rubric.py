"""Times a local rubric of 5 criteria on 256-token completions, beside a plain transformers loop.

python -m benchmarks.rubric [MODEL] [fp32|bf16]
"""

import random
import sys
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchtune_judges.models.source import DTYPES
from torchtune_judges.processes.cpu import tune_for_cpu
from torchtune_judges.rewards import get_rubric_reward
from torchtune_judges.rewards.rubric import write_question

CRITERIA = {
    "polite": "Is polite.",
    "example": "Gives a concrete example.",
    "plain": "Uses words that a child would know.",
    "honest": "Says what it is not sure of.",
    "next": "Ends by suggesting a next step.",
}
WORDS = "the a river stone light walks slowly over under bright quiet town and we you it is was".split()  # noqa: SIM905
COMPLETIONS, TOKENS, REPEATS = 4, 256, 3


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", dtype: str = "fp32") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tune_for_cpu()
    tokenizer, rng = AutoTokenizer.from_pretrained(name), random.Random(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype]).to(device)

    def text(tokens: int) -> str:
        words = " ".join(rng.choices(WORDS, k=tokens))
        return tokenizer.decode(tokenizer.encode(words, add_special_tokens=False)[:tokens])

    prompts, completions = ([text(size) for _ in range(COMPLETIONS)] for size in (24, TOKENS))
    spellings = (
        [gap + w for w in (word, word.title(), word.upper()) for gap in ("", " ")] for word in ("yes", "no")
    )
    encoded = ([tokenizer.encode(one, add_special_tokens=False) for one in own] for own in spellings)
    yes, no = ([ids[0] for ids in own if len(ids) == 1] for own in encoded)

    @torch.inference_mode()
    def plain() -> list[float]:
        answers = []
        for criterion in CRITERIA.values():
            for prompt, completion in zip(prompts, completions, strict=True):
                chat = write_question(prompt, completion, criterion).messages
                inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
                logits = model(**inputs.to(device), use_cache=False, logits_to_keep=1).logits[0, -1].float()
                answers.append((logits[yes].logsumexp(0) - logits[no].logsumexp(0)).sigmoid().item())
        return answers

    reward = get_rubric_reward(name, CRITERIA, dtype=dtype)

    def ours() -> list[float]:
        met: dict[str, list[float]] = {}
        reward(prompts, completions, log_criterion=met.__setitem__)
        return [value for criterion in CRITERIA for value in met[criterion]]

    gap = max(abs(a - b) for a, b in zip(plain(), ours(), strict=True))  # also the warm-up
    seconds: dict[str, list[float]] = {"plain": [], "ours": []}
    for loop in [plain, ours] * REPEATS:
        start = time.perf_counter()
        loop()
        seconds[loop.__name__].append((time.perf_counter() - start) / COMPLETIONS)
    slow, fast = map(median, seconds.values())
    print(
        f"Seconds a completion: {slow:.3f} in transformers and {fast:.3f} here, {slow / fast:.1f} x as fast."
    )
    print(f"The probabilities differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
