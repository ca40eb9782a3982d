"""Sums of two-digit numbers, and a tiny transformer that has learnt them from often wrong answers."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SYMBOLS = [*"0123456789+=", "<end>"]
END = SYMBOLS.index("<end>")
PRETRAINING_STEPS = 3000
Row = dict[str, str]


def splits() -> dict[str, list[Row]]:
    """A sum is in one split only, in either order. `train` is a part of `pretrain`."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]
    random.Random(0).shuffle(pairs)
    parts = {"test": pairs[:300], "tune": pairs[300:600], "train": pairs[600:800], "pretrain": pairs[600:]}
    return {
        name: [{"prompt": f"{x}+{y}=", "solution": str(a + b)} for a, b in own for x, y in [(a, b), (b, a)]]
        for name, own in parts.items()
    }


def encode(rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Right-padded ids, and labels for the answers."""
    texts = [[*map(SYMBOLS.index, row["prompt"] + row["solution"]), END] for row in rows]
    labels = torch.tensor([text + [-100] * (10 - len(text)) for text in texts])
    ids = labels.clamp(min=0)
    labels[:, :6] = -100
    return ids, labels


def is_right(completions: list[Any], solution: list[str], **kwargs: Any) -> list[float]:
    return [float(one[0]["content"] == gold) for one, gold in zip(completions, solution, strict=True)]


def sloppy(row: Row, rng: random.Random) -> Row:
    """Forgets most carries, so that the likeliest answer is often wrong, and slips in either digit."""
    a, b = map(int, row["prompt"][:-1].split("+"))
    forgotten = 10 * (a % 10 + b % 10 > 9 and rng.random() < 0.6)
    slip = rng.choice([-10, -2, -1, 1, 2, 10]) * (rng.random() < 0.3)
    return row | {"solution": str(a + b - forgotten + slip)}


def prepare(folder: Path) -> None:
    """Writes the prompts, and a pretrained model that samples the right answer about half the time."""
    rows, rng = splits(), random.Random(0)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(SYMBOLS), bos_token_id=None, eos_token_id=END, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=PRETRAINING_STEPS)
    for _ in range(PRETRAINING_STEPS):
        ids, labels = encode([sloppy(row, rng) for row in rng.sample(rows["pretrain"], 128)])
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    symbols = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(SYMBOLS)}, "<end>"))
    symbols.pre_tokenizer, symbols.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=symbols, eos_token="<end>").save_pretrained(folder / "model")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows["train"]))
    model.save_pretrained(folder / "model")
