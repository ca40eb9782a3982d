import pickle

import pytest

from torchtune_judges import rewards

RIGHT, WRONG = r"\boxed{4}", r"\boxed{5}"


@pytest.mark.parametrize(
    "completion", [RIGHT, [{"content": RIGHT}], [{"role": "assistant", "content": RIGHT}]]
)
def test_each_form_of_a_completion_is_accepted(completion):
    assert rewards.accuracy_reward(completions=[completion], solution=["4"], unused=[1]) == [1.0]


def test_reasoning_accuracy_reads_after_the_last_of_any_delimiter():
    texts = [f"A {WRONG} B {WRONG} A {RIGHT}", f"A {RIGHT} B", RIGHT, RIGHT]
    assert rewards.reasoning_accuracy_reward(texts, [4, 4, 4, "no idea"], ["A", "B"]) == [1.0, 0.0, 0.0, None]


def test_cosine_reward_runs_between_its_end_values():
    reward, lengths = rewards.get_cosine_scaled_reward(60, -10, -2, 1, 5), [[0] * n for n in (0, 20, 60, 99)]
    assert reward([RIGHT] * 4, [4] * 4, lengths) == pytest.approx([5, 4, 1, 1])
    assert reward([WRONG] * 4, [4] * 4, lengths) == pytest.approx([-10, -8, -2, -2])
    assert reward([RIGHT], ["no idea"], [[0]]) == [None]


def test_think_format():
    texts = [
        "<think>\na\n</think>\nb",
        "<think></think>",
        " <think>a</think>",
        "<think>a</think><think>",
        "a</think>",
    ]
    assert rewards.think_format_reward(texts) == [1, 1, 0, 0, 0]
    assert rewards.think_format_reward(texts, rendered_prompts=["Q<think>\n"] * 5) == [0, 0, 0, 0, 1]


def test_repetition_and_overlong_edges():
    assert rewards.get_repetition_penalty_reward(3, -2.0)([[], [1, 1], [1, 2, 1, 2, 1, 2]]) == [0, 0, -1]
    assert rewards.get_soft_overlong_punishment(10, 4)([[0] * n for n in (6, 7, 10, 11)]) == [
        0,
        -0.25,
        -1,
        -1,
    ]
    assert rewards.get_soft_overlong_punishment(10, 0)([[0] * 10, [0] * 11]) == [0, -1]


@pytest.mark.parametrize(
    "reward",
    [
        rewards.get_cosine_scaled_reward(5),
        rewards.get_repetition_penalty_reward(1),
        rewards.get_soft_overlong_punishment(3, 2),
    ],
)
def test_a_factorys_result_has_a_name_and_pickles(reward):
    batch = {"completions": [RIGHT], "solution": [4], "completion_ids": [[1, 1]]}
    copy = pickle.loads(pickle.dumps(reward))
    assert copy(**batch) == reward(**batch) != [0] and copy.__name__.endswith("_reward") and {reward}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rewards.accuracy_reward([RIGHT], [4, 4]), "completions has 1, solution has 2"),
        (lambda: rewards.accuracy_reward([RIGHT], "4"), "solution must be a list"),
        (lambda: rewards.accuracy_reward([4], [4]), "A completion is a string"),
        (lambda: rewards.reasoning_accuracy_reward([RIGHT], [4], "</think>"), "reasoning_delimiters"),
        (lambda: rewards.get_cosine_scaled_reward(0), "max_len"),
        (lambda: rewards.get_cosine_scaled_reward(9, float("nan")), "min_value_wrong"),
        (lambda: rewards.get_cosine_scaled_reward(9)([RIGHT], [4], []), "completion_ids has 0"),
        (lambda: rewards.get_repetition_penalty_reward(0), "ngram_size"),
        (lambda: rewards.get_repetition_penalty_reward(3, 0.5), "max_penalty"),
        (lambda: rewards.get_repetition_penalty_reward()([1, 2]), "a list of token ids per completion"),
        (lambda: rewards.get_soft_overlong_punishment(10, 11), "exceeds"),
        (lambda: rewards.get_soft_overlong_punishment(10, -1), "soft_punish_cache"),
    ],
)
def test_nonsense_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
