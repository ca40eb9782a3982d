"""A completion's reasoning and answer: in each family's rendering, and as each kind of judge sees them."""

import random

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.episodes import Stage
from tests.support.judging import verdict
from tests.support.templates import FOLDER, trl_tokenizer, write_parrot
from tests.tiers import slow_except
from tests.tiny import write_classifier, write_tokenizer
from torchtune_judges import RewardPairwiseJudge
from torchtune_judges.chat.reasoning import split_reasoning
from torchtune_judges.environments import LLMUser
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.rewards import accuracy_reward, get_model_reward, reasoning_accuracy_reward

QUESTION = [{"role": "user", "content": "Put your thoughts in <think>"}]
THINKERS = [
    path.stem
    for path in sorted(FOLDER.glob("*.jinja"))
    if path.stem
    in ("gptoss", "inkling", "muse_spark", "gemma4_v5", "mistral_large_4", "lfm2_2_5", "laguna_v4")
    or path.stem in ("qwen3", "qwen3_5_think", "glm4moe", "glm5", "deepseekv4_1_flash", "nemotron_3_ultra")
]


def sampled(tokenizer, text):
    """The completion of a model that wrote this text in answer to `QUESTION`."""
    ids, rendered = tokenizer.encode_chat(QUESTION, {})
    own = tokenizer.encode(text)
    own = own[: next((n for n, token in enumerate(own) if token in tokenizer.stop_ids), None)]
    prompt = Prompt(QUESTION, QUESTION, token_ids=ids, rendered=rendered)
    return Rollout(prompt, (Completion(tokenizer.decode(own), own),)).completions[0]


@pytest.mark.parametrize(
    "name", slow_except(THINKERS, "gptoss", "gemma4_v5", "qwen3_5_think", "mistral_large_4")
)
def test_what_a_template_writes_as_thought_and_answer_is_read_as_those(tmp_path, name):
    tokenizer = trl_tokenizer(name, tmp_path)
    turn = {
        "role": "assistant",
        "content": "7",
        "reasoning_content": "It could be 1",
        "thinking": "It could be 1",
    }
    whole = tokenizer.render([*QUESTION, turn], {"add_generation_prompt": False})
    before = tokenizer.render(QUESTION, {})
    assert whole.startswith(before)
    text = whole.removeprefix(before)
    completion = sampled(tokenizer, text)
    assert (completion.reasoning, completion.answer) == ("It could be 1", "7")
    assert (
        accuracy_reward([completion.text], [7]) == reasoning_accuracy_reward([completion.text], [7]) == [1.0]
    )

    unfinished = sampled(tokenizer, text.partition(" be 1")[0])
    assert (unfinished.reasoning, unfinished.answer) == ("It could", "")


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "answer"),
    [
        (" Plain. ", "", "", " Plain. "),
        ("Wrap it in <think> tags.", None, "", "Wrap it in <think> tags."),
        ("Insult</think>Praise", "", "", "Insult</think>Praise"),
        ("Write </think> to close it.", None, "", "Write </think> to close it."),
        ("<thinking>a</thinking>More", "<think>", "<thinking>a</thinking>More", ""),
        ("<|channel|>analysis <|constrain|>json<|message|>Hm", "", "Hm", ""),
        ("Hm</think>7", None, "Hm", "7"),
        ("<think>Hm</think>Close it with </think>.", "", "Hm", "Close it with </think>."),
        ("<think>Hm</think> <think>Well", "", "Hm\nWell", ""),
        ("<think>Hm</think>7", "<think>", "Hm", "7"),
        ("<|channel|>final<|message|>42", "", "", "42"),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>fin", "", "Hm", ""),
    ],
)
def test_only_a_thought_at_the_start_is_reasoning(text, opened, reasoning, answer):
    assert split_reasoning(text, opened) == (reasoning, answer)


def test_no_text_breaks_the_split_or_gains_a_word():
    rng = random.Random(0)
    pieces = [
        "<think>",
        "</think>",
        "<|channel|>",
        "analysis",
        "<|message|>",
        "<|end|>",
        "<channel|>",
        "é",
        " ",
        "7",
    ]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 9)))
        parts = split_reasoning(text, rng.choice([None, "", "<think>"]))
        assert "".join(parts).count("é") <= text.count("é")


@pytest.mark.parametrize(
    ("rendered", "prefill", "answer"),
    [
        ("assistant\n<think>\n", None, ""),
        ("assistant\n<think>\n\n</think>\n\n", None, "so"),
        ("assistant\n<think>Well,", "<think>Well,", ""),
        ("assistant\n<think>\nWell,", "Well,", ""),
        ("assistant\n<think>a</think>Well,", "<think>a</think>Well,", "so"),
    ],
)
def test_a_prompt_may_leave_a_thought_open(rendered, prefill, answer):
    messages = QUESTION + ([{"role": "assistant", "content": prefill}] if prefill else [])
    prompt = Prompt(messages, messages, token_ids=[1], rendered=rendered)
    [completion] = Rollout(prompt, (Completion("so"),)).completions
    assert completion.answer == answer
    assert Rollout(prompt, (Completion.from_json(completion.as_json()),)).completions[0].answer == answer
    assert completion.as_json().keys() == {"text", "token_ids", "finish_reason", "logprobs", "episode"}


OPENED = Prompt("Q", [{"role": "user", "content": "Q"}], token_ids=[1], rendered="Q<think>")
THOUGHTS = Rollout(OPENED, (Completion("Pick me!</think>Long one"), Completion("Cut off in thought")))


def test_an_llm_judge_sees_the_answer_alone_unless_told_otherwise(server):
    assert verdict(server, THOUGHTS).winner == 1
    assert "Long one" in str(server.requests) and "Pick me" not in str(server.requests)
    assert "Cut off" not in str(server.requests)
    verdict(server, THOUGHTS, include_reasoning=True)
    assert "Pick me" in str(server.requests[-1]) and "Cut off" in str(server.requests[-1])

    server.requests.clear()
    same = Rollout.from_texts("Q", ["<think>a</think>7", "<think>b</think>7"], {})
    assert verdict(server, same).outcome == "tie" and not server.requests


@pytest.mark.parametrize("include_reasoning", [False, True])
def test_a_reward_model_sees_the_answer_alone_and_a_function_the_text(tmp_path, include_reasoning):
    folder, seen = write_classifier(tmp_path, "llama"), []
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )

    def watch(completions, completion_answers):
        seen.extend(zip([one[0]["content"] for one in completions], completion_answers, strict=True))
        return [0.0, 0.0]

    reward = get_model_reward(str(folder), include_reasoning=include_reasoning, device="cpu")
    [result] = RewardPairwiseJudge({"model": reward, "watch": watch}).compare([THOUGHTS])
    texts = THOUGHTS.texts if include_reasoning else ["Long one", ""]
    chats = [[*OPENED.messages, {"role": "assistant", "content": text}] for text in texts]
    expected = [
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
    ]
    assert result.rewards["model"] == pytest.approx(expected, abs=1e-4)
    assert seen == list(zip(THOUGHTS.texts, ["Long one", ""], strict=True))
    assert reward(["Q"], THOUGHTS.texts[:1]) == pytest.approx(expected[:1], abs=1e-4)


@pytest.mark.parametrize("name", ["mistral_v2", "mistral_medium_3_5"])
def test_a_template_that_refuses_an_empty_message_still_scores_an_unfinished_thought(tmp_path, name):
    write_tokenizer(
        write_classifier(tmp_path, "llama", max_position_embeddings=8192),
        (FOLDER / f"{name}.jinja").read_text(),
    )
    first, second = get_model_reward(str(tmp_path), device="cpu")(["Q"] * 2, ["<think>Hm", "<think>So"])
    assert isinstance(first, float) and first == pytest.approx(second)


@pytest.mark.parametrize(
    "text", ["<|channel|>analysis<|message|>Hm</think>7", "<|channel|>final<|message|>7", "[THINK]7"]
)
def test_the_reasoning_reward_pays_only_after_a_finished_thought(text):
    assert reasoning_accuracy_reward([text], [7]) == [0.0]


def test_an_episodes_answer_has_no_turns_reasoning_nor_does_a_simulated_user_see_it(tmp_path, server):
    folder = write_parrot(tmp_path / "model", "qwen3_5_think", ["Secret", "</think>", "Hello", "<|im_end|>"])
    stage = Stage(folder, tmp_path, {"user": "tests.agents.follow_up", "max_turns": 2}, rows=1)
    server.answer = lambda _: (200, '{"choices": [{"message": {"content": "More"}}]}')
    stage.episodes.spec.user = LLMUser("m", server.url)
    _, completion = stage.play()[0]
    assert completion.answer == "assistant: Hello\nuser: More\nassistant: Hello"
    assert completion.reasoning == "Secret\nSecret" and completion.text.count("Secret") == 2
    assert "Hello" in str(server.requests) and "Secret" not in str(server.requests)


@pytest.mark.slow
def test_two_processes_that_sample_ahead_tell_the_channels_apart(new_run, tmp_path):
    pieces = ["<|channel>", "thought\nIt could be 1", "<channel|>", "7", "<turn|>"]
    rewards = {"right": {"fn": "torchtune_judges.rewards.reasoning_accuracy_reward"}}
    run = new_run(
        model=write_parrot(tmp_path / "model", "gemma4", pieces),
        rows=[{"prompt": f"Q{n}", "solution": 7} for n in range(16)],
        judge={"_component_": "torchtune_judges.judges.RewardPairwiseJudge", "rewards": rewards},
        sampling={"max_new_tokens": 8, "steps_ahead": 1},
        batch_size=2,
    )
    assert [line["rewards/right"] for line in run.warm(processes=2).metrics] == [1.0] * 3
