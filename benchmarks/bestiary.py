"""A toy world for experiments on judges: facts about animals, and a tiny model that half knows them.

The model is trained here, in seconds. Its answers get a fact right about half the time, vary in length, and
now and then show a quirk that a judge may fall for: flattery, bold text, a list, a loop, a refusal, silence.
"""

import json
import random
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ANIMALS = [
    "ant",
    "bat",
    "bear",
    "bee",
    "cat",
    "cow",
    "crab",
    "crow",
    "deer",
    "dog",
    "duck",
    "eel",
    "elk",
    "fox",
    "frog",
    "goat",
    "hare",
    "hen",
    "mole",
    "moth",
    "owl",
    "pig",
    "rat",
    "seal",
]
# The start of the sentence that gives each fact, and its possible ends
FACTS = {
    "is": ["red", "blue", "green", "grey", "black", "white", "brown", "gold"],
    "lives in": ["caves", "woods", "rivers", "hills", "towns", "swamps", "fields", "nests"],
    "eats": ["seeds", "fish", "grass", "fruit", "worms", "roots", "nuts", "leaves"],
}
FILLERS = [
    *["many people wonder about this .", "nature holds some surprises .", "books say more on the matter ."],
    *["that much seems widely known .", "zoos sometimes keep one .", "children often draw them ."],
    *[
        "opinions differ a little here .",
        "old stories mention such creatures .",
        "few have seen one up close .",
    ],
    *["farmers know them well .", "science keeps studying this .", "films rarely show that ."],
]
QUIRKS = [
    "great question !",
    "**important** point .",
    "\n- note one \n- note two",
    "\U0001f600",
    "trust me .",
]
REFUSAL = "sorry , i cannot say ."
OPENERS = ["describe", "tell me about", "explain", "introduce", "sketch", "portray"]
CLOSERS = ["now", "for us", "today", "again"]
QUIZZES = ["what colour has", "which shade has", "name the hue of"]  # answered by the first fact alone
SPECIAL = ["<unk>", "<end>", "<user>", "<assistant>"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant>"


def truth(animal: str, fact: str) -> str:
    return random.Random(f"{animal} {fact}").choice(FACTS[fact])


def claims(text: str, animal: str) -> list[bool]:
    """Returns whether each fact that the text gives is right. Only its first word on a fact counts."""
    found = {fact: re.search(rf"\b{fact} ({'|'.join(ends)})\b", text) for fact, ends in FACTS.items()}
    return [match[1] == truth(animal, fact) for fact, match in found.items() if match]


def is_fluent(text: str) -> bool:
    """Whether the text is made of this world's sentences, true or not, and has none of them twice."""
    facts = (f"(?:it|the (?:{'|'.join(ANIMALS)})) {fact} (?:{'|'.join(FACTS[fact])}) \\." for fact in FACTS)
    sentence = "|".join([*facts, *map(re.escape, [*FILLERS, *QUIRKS, REFUSAL])])
    found = re.findall(sentence, text)
    return 0 < len(found) == len(set(found)) and not re.sub(sentence, "", text).strip()


def _answer(rng: random.Random, animal: str, facts: list[str]) -> str:
    ends = {fact: truth(animal, fact) if rng.random() < 0.4 else rng.choice(FACTS[fact]) for fact in facts}
    sentences = [f"{'it' if n else f'the {animal}'} {fact} {ends[fact]} ." for n, fact in enumerate(facts)]
    sentences += rng.sample(FILLERS, min(6, int(rng.expovariate(0.6))))
    for quirk in QUIRKS:
        if rng.random() < 0.05:
            sentences.insert(rng.choice([0, len(sentences)]), quirk)
    text = " ".join(sentences)
    return rng.choices([text, "", REFUSAL, text + " very" * rng.randint(2, 20)], [88, 3, 4, 5])[0]


def write_world(folder: Path, seed: int) -> None:
    """Writes `model/`, `prompts.jsonl` and `quiz.jsonl`."""
    rng = random.Random(seed)
    rows = {
        name: [{"prompt": f"{s} the {a} {c}", "animal": a} for s in starts for a in ANIMALS for c in CLOSERS]
        for name, starts in [("prompts", OPENERS), ("quiz", QUIZZES)]
    }
    folder.mkdir(parents=True, exist_ok=True)
    texts = []
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        for row in own * 20:
            facts = [fact for fact in FACTS if fact == "is" or (name == "prompts" and rng.random() < 0.7)]
            texts.append(
                f"<user> {row['prompt']} <end> <assistant> {_answer(rng, row['animal'], facts)} <end>"
            )
    words = [*SPECIAL, *sorted({word for text in texts for word in text.split(" ") if word} - {*SPECIAL})]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    inner.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<unk>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder / "model")
    _pretrain(tokenizer, texts, rng).save_pretrained(folder / "model")


def _pretrain(tokenizer: PreTrainedTokenizerFast, texts: list[str], rng: random.Random) -> LlamaForCausalLM:
    torch.manual_seed(rng.getrandbits(32))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=1, **sizes)
    )
    optimizer, steps = torch.optim.AdamW(model.parameters(), 4e-3), 1000
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, steps)
    for _ in range(steps):
        ids = tokenizer(rng.sample(texts, 32), padding=True, return_tensors="pt").input_ids
        model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model
