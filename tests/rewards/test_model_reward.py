import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.tiny import write_classifier
from torchtune_judges.errors import InputError
from torchtune_judges.models.judge_models import JudgeModel
from torchtune_judges.rewards import get_model_reward

PROMPTS, TEXTS = ["Hi", "A longer prompt", "Hm"], ["A longer completion", "", "Yes"]


def load(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_a_batch_gives_each_pairs_own_log_odds(classifier):
    model, tokenizer = load(classifier)
    logits = [
        model(torch.tensor([tokenizer.encode(p, t)])).logits[0] for p, t in zip(PROMPTS, TEXTS, strict=True)
    ]
    expected = [row.softmax(0)[1].logit().item() for row in logits]
    reward = get_model_reward(str(classifier), "positive", batch_size=2, device="cpu")
    assert reward(prompts=PROMPTS, completions=TEXTS) == pytest.approx(expected, abs=1e-4)
    assert pickle.loads(pickle.dumps(reward))(prompts=PROMPTS, completions=TEXTS) == pytest.approx(
        expected, abs=1e-4
    )


def test_a_chat_model_without_a_pad_id_reads_its_own_template(tmp_path):
    model, tokenizer = load(write_classifier(tmp_path, "llama"))
    chats = [
        [{"role": "user", "content": p}, {"role": "assistant", "content": t}]
        for p, t in zip(PROMPTS, TEXTS, strict=True)
    ]
    expected = [
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
    ]
    reward = get_model_reward(str(tmp_path), device="cpu")
    assert reward(prompts=[chat[:1] for chat in chats], completions=TEXTS) == pytest.approx(
        expected, abs=1e-4
    )


def test_too_long_an_input_loses_the_prompts_start_never_the_completion(classifier):
    reward, logged = get_model_reward(str(classifier), 1, max_tokens=10, device="cpu"), {}
    values = reward(["0123456789", "456789", "p"], ["abcd", "abcd", "x" * 11], logged.__setitem__)
    assert values == [pytest.approx(values[1]), values[1], None]
    assert logged == {"prompt_cut": [True, False, False], "completion_too_long": [False, False, True]}


def test_an_unclear_label_or_an_untrained_head_is_refused(classifier, model):
    with pytest.raises(InputError, match=r"label must name .*POSITIVE"):
        get_model_reward(str(classifier))
    with pytest.raises(InputError, match=r"lacks score\.weight"):
        get_model_reward(str(model), 0, device="cpu")(["p"], ["c"])


def test_a_model_that_counts_positions_after_its_padding_still_takes_a_long_prompt(tmp_path):
    reward = get_model_reward(str(write_classifier(tmp_path, "roberta", pad_token_id=1)))
    assert reward.max_tokens == 126 and isinstance(reward(["a" * 300], ["b"])[0], float)


def test_judges_that_load_in_several_threads_each_get_their_tied_weights(model_of):
    folder = str(model_of("qwen2"))
    with ThreadPoolExecutor(4) as pool:
        models = list(
            pool.map(lambda _: JudgeModel(folder, None, False, "cpu", "generate").module, range(16))
        )
    assert all(model.lm_head.weight is model.model.embed_tokens.weight for model in models)
