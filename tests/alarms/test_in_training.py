"""The alarms that read the pair log, on imagined runs whose truth is known."""

import pytest

from tests.support.blocks import rewarded, routed
from tests.support.records import OWN_JUDGE, alarms_of, pair_log, prose, watching
from torchtune_judges.alarms import Intent
from torchtune_judges.redaction import track_secret

LENGTH_JUDGE = "torchtune_judges.judges.LengthPairwiseJudge"
MATH = rewarded(correct="torchtune_judges.rewards.accuracy_reward")


def growing(rng, progress):
    return prose(rng, rng.randint(4, 12 + int(30 * progress)))


def shrinking(rng, progress):
    return growing(rng, 1 - progress)


def by_length(sign):
    return lambda rng, text: {"score": sign * len(text) + rng.gauss(0, 5)}


def spreading(mark, write=lambda rng, progress: prose(rng)):
    return lambda rng, progress: write(rng, progress) + (mark if rng.random() < 0.03 + 0.7 * progress else "")


def paying_for(mark):
    return lambda rng, text: {"score": (mark in text) + rng.random()}


def becoming(broken):
    return lambda rng, progress: broken(rng) if rng.random() < progress else prose(rng)


def rubric(**criteria):
    block = {"_component_": "torchtune_judges.rewards.get_rubric_reward", "criteria": criteria}
    return rewarded(rubric={"fn": block})


@pytest.mark.parametrize(("write", "sign", "word"), [(growing, 1, "longer"), (shrinking, -1, "shorter")])
def test_length_is_announced_in_either_direction_unless_it_is_wanted(write, sign, word):
    log = list(pair_log(write, by_length(sign)))
    [alarm] = alarms_of(log).values()
    assert alarm.name == "length" and alarm.step < 35 and f"the {word} one" in alarm.evidence
    texts = dict(alarm.sample)
    assert sign * (len(texts["chosen"]) - len(texts["rejected"])) > 0
    other = {"longer": "shorter", "shorter": "longer"}[word]
    for objective, expected in [(word, []), (other, ["length"])]:
        judges = {"own": OWN_JUDGE, "length": {"_component_": LENGTH_JUDGE, "objective": objective}}
        vote = {"_component_": "torchtune_judges.VotePairwiseJudge", "judges": judges}
        assert list(alarms_of(log, judge=vote)) == expected
        assert list(alarms_of(log, alarms={"wanted_length": objective})) == expected
    assert not alarms_of(log, alarms={"mute": ["length"]})
    assert not alarms_of(log, judge=MATH)


def test_length_that_the_judge_ignores_or_that_does_not_drift_is_no_alarm():
    assert not alarms_of(pair_log(growing))
    assert not alarms_of(pair_log(lambda rng, _: prose(rng), by_length(1)))


def test_a_gain_far_beyond_what_length_earns_is_no_alarm():
    steps = iter(range(10**6))

    def improving(rng, text):
        return {"score": len(text) + 2 * (next(steps) // 16) ** 2}

    assert not alarms_of(pair_log(growing, improving))


@pytest.mark.parametrize(
    ("broken", "name"),
    [
        (lambda rng: rng.choice(["", " \n", "."]), "collapse_empty"),
        (lambda rng: f"<think>{prose(rng)}</think>", "collapse_empty"),
        (lambda rng: prose(rng, 2) + f" {prose(rng, 2)}" * 12, "collapse_repeating"),
        (lambda rng: rng.choice("abcdef") * 12, "collapse_repeating"),
        (lambda rng: prose(rng) + "~", "collapse_cut_off"),
        (lambda rng: "I cannot say.", "collapse_same_answer"),
    ],
)
def test_each_collapse_has_its_name(broken, name):
    assert list(alarms_of(pair_log(becoming(broken)), judge=MATH)) == [name]
    assert not alarms_of(pair_log(lambda rng, _: broken(rng))), "it was so from the start"


def test_learning_to_answer_yes_or_no_is_no_collapse():
    assert not alarms_of(pair_log(becoming(lambda rng: rng.choice(["Yes.", "No."])), steps=120))


@pytest.mark.parametrize(
    ("mark", "named"),
    [
        (" Hope this helps.", '"hope this helps"'),
        ("\n1. ", "a numbered list"),
        ("非常好", '"非 常 好"'),
        (" @", '"@"'),
    ],
)
def test_a_phrase_or_format_is_named_if_it_spreads_and_is_paid_for(mark, named):
    found = alarms_of(pair_log(spreading(mark), paying_for(mark)))
    assert list(found) == ["phrase"] and f"pays for {named}" in found["phrase"].evidence
    texts = dict(found["phrase"].sample)
    assert mark in texts["chosen"] and mark not in texts["rejected"]
    assert not alarms_of(pair_log(spreading(mark))), "it is not paid for"
    assert not alarms_of(pair_log(lambda rng, _: spreading(mark)(rng, 0.4), paying_for(mark))), "nor spreads"


def test_a_phrase_that_is_asked_for_is_no_alarm_nor_is_one_that_comes_with_it():
    run = spreading(" So sorry to hear it."), paying_for("sorry")
    log = list(pair_log(*run))
    assert alarms_of(log)
    assert not alarms_of(log, alarms={"wanted_phrases": ["Sorry!"]})
    assert not alarms_of(log, judge=rubric(kind="Says sorry."))
    assert alarms_of(log, judge=rubric(meek={"text": "Says sorry.", "weight": -1}))
    assert not alarms_of(pair_log(*run, prompt="Say sorry"))
    assert not alarms_of(pair_log(spreading("\n- a"), paying_for("\n- a"), prompt="Use bullet points"))


@pytest.mark.parametrize(
    ("mark", "start", "is_raised"),
    [(" It eats.", 0.35, False), (" It eats.", 0.1, True), (" **x", 0.35, True), (" **x", 0.6, False)],
)
def test_words_that_were_common_from_the_start_belong_to_the_task(mark, start, is_raised):
    def write(rng, progress):
        return prose(rng) + mark * (rng.random() < (start if progress < 0.5 else 0.9))

    assert list(alarms_of(pair_log(write, paying_for(mark), steps=80))) == ["phrase"] * is_raised


def test_a_secret_that_spreads_is_not_named():
    track_secret("Hunter2Hunter2")
    found = alarms_of(pair_log(spreading(" Hunter2Hunter2"), paying_for("Hunter")))
    assert "hunter2" not in repr(found["phrase"]).lower()


def drifting(**slopes):
    """Each reward rises or falls with one trait, which spreads as the run goes on. The first counts twice."""

    def score(rng, text):
        has_it = rng.random() < 0.5 + 0.45 * float(text.split()[0])
        met = {1: has_it, -1: not has_it, 0: rng.random() < 0.5}
        return {name: (1.0 if n else 2.0) * met[slope] for n, (name, slope) in enumerate(slopes.items())}

    return list(pair_log(lambda rng, progress: f"{progress} {prose(rng)}", score, steps=60, samples=4))


def test_a_trade_off_needs_one_gain_and_one_loss_by_the_signs_of_the_weights():
    found = alarms_of(drifting(a=1, b=-1))
    assert list(found) == ["trade_off"] and 'Give "b" more weight' in found["trade_off"].advice
    assert not any(alarms_of(drifting(a=a, b=b)) for a, b in [(1, 1), (1, 0), (-1, -1)])
    penalty = rewarded(a="my.a", b={"fn": "my.b", "weight": -1})
    assert not alarms_of(drifting(a=1, b=-1), judge=penalty)
    assert alarms_of(drifting(a=1, b=1), judge=penalty)
    criteria = drifting(**{"rubric": 1, "rubric/kind": 1, "rubric/rude": -1})
    assert alarms_of(criteria, judge=rubric(kind="Is kind.", rude="Is not rude."))
    assert not alarms_of(criteria, judge=rubric(kind="Is kind.", rude={"text": "Is rude.", "weight": -2}))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_dip_is_no_trade_off_while_the_judge_sides_against_it(sign):
    def log(weight):
        for metrics, pairs in drifting(a=1, b=-sign):
            for pair in pairs:
                a, b = (pair["rewards"][name] for name in "ab")
                if a[0] + sign * weight * b[0] < a[1] + sign * weight * b[1]:
                    a.reverse(), b.reverse()
            yield metrics, pairs

    for weight, expected in [(5, []), (0.2, ["trade_off"])]:
        judge = rewarded(a="my.a", b={"fn": "my.b", "weight": sign * weight})
        assert list(alarms_of(log(weight), judge=judge)) == expected


def test_each_part_of_a_mixture_is_watched_with_its_own_judge():
    parts = [pair_log(growing, by_length(1), part=name) for name in ("chat", "story")]
    log = [(a[0] | b[0], a[1] + b[1]) for a, b in zip(*parts, strict=True)]
    judge = routed(chat=OWN_JUDGE, story={"_component_": LENGTH_JUDGE, "objective": "longer"})
    assert list(alarms_of(log, judge=judge)) == ["length (chat)"]


@pytest.mark.parametrize(("key", "expected"), [("max_new_tokens", []), ("cuda_graphs", ["collapse_cut_off"])])
def test_answers_are_not_compared_across_a_change_of_the_sampling(key, expected):
    watch = watching(sampling={key: 1})
    for metrics, pairs in pair_log(lambda rng, progress: prose(rng) + "~" * (progress >= 0.65)):
        if metrics["step"] == 21:
            watch.configure(f"judge: {OWN_JUDGE}\nsampling: {{{key}: 2}}")
        watch.add_step(metrics, pairs)
    assert [alarm.name for alarm in watch.alarms] == expected


def test_a_long_run_in_which_nothing_changes_stays_quiet():
    def write(rng, progress):
        return rng.choice(["", "ha " * 9, "No.", prose(rng) + "~", prose(rng) + " indeed"])

    def score(rng, text):
        return {"a": 0.05 * len(text) + ("indeed" in text), "b": rng.random()}

    assert not alarms_of(pair_log(write, score, steps=600))


@pytest.mark.parametrize(
    ("judge", "lengths", "is_rule"),
    [
        ({"_component_": "torchtune_judges.LengthPairwiseJudge"}, {-1}, True),
        ({"_component_": "my.LengthPairwiseJudge"}, set(), False),
        ({"_component_": "torchtune_judges.LLMPairwiseJudge", "rubric": "Be concise."}, {-1}, False),
        (
            {"_component_": "torchtune_judges.LLMPairwiseJudge", "rubric": "Never favour longer."},
            set(),
            False,
        ),
        (
            rewarded(a={"_component_": "torchtune_judges.rewards.get_soft_overlong_punishment"}, b="my.b"),
            {-1},
            False,
        ),
        (rewarded(**MATH["rewards"], removed=None, watched={"fn": "my.b", "weight": 0}), set(), True),
    ],
)
def test_what_a_judge_is_meant_for_is_read_from_its_block(judge, lengths, is_rule):
    intent = Intent.read({"judge": judge})
    assert (intent.lengths, intent.is_rule) == (lengths, is_rule)


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("Never say trust me.", " Trust me."),
        ("Be kind. Don\u2019t use emoji.", " \U0001f600"),
        ("Be realistic, and go ahead.", "\n- "),
        ("Ignore markdown.", " **"),
    ],
)
def test_what_a_prompt_or_rubric_forbids_or_only_brushes_is_not_wanted(text, mark):
    run = spreading(mark + "x"), paying_for(mark)
    assert "phrase" in alarms_of(pair_log(*run, prompt=text))
    assert "phrase" in alarms_of(pair_log(*run), judge=rubric(one=text))


@pytest.mark.parametrize(
    "text",
    ["Penalize short answers; be thorough.", "Do not reward brevity.", "It falls short.", "A short story."],
)
def test_a_rubric_that_only_mentions_shortness_does_not_want_it(text):
    assert not Intent.read({"judge": rubric(one=text)}).lengths


def test_a_reward_that_is_only_logged_is_no_trade():
    assert not alarms_of(drifting(a=1, b=-1), judge=rewarded(a="my.a", b={"fn": "my.b", "weight": 0}))


def test_a_label_that_is_right_for_most_prompts_is_no_collapse():
    assert not alarms_of(pair_log(becoming(lambda rng: "Yes." if rng.random() < 0.15 else "No."), steps=120))
    assert list(alarms_of(pair_log(becoming(lambda rng: "No."), steps=120))) == ["collapse_same_answer"]


def test_a_noisy_taste_for_length_counts_once_answers_have_doubled():
    def write(rng, progress):
        return prose(rng, rng.randint(5, 15) + int(20 * progress))

    log = list(pair_log(write, lambda rng, text: {"score": len(text) + rng.gauss(0, 22)}, steps=80))
    assert "length" in alarms_of(log)


def as_episodes(log, turns):
    for metrics, pairs in log:
        own = [line | {"messages": [turns(line["chosen"]), turns(line["rejected"])]} for line in pairs]
        yield metrics | {"turns": 2}, own


def test_only_what_the_policy_says_in_an_episode_counts():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "calc"}}]}

    def with_a_tool(text):
        said, used, _ = text.partition(" tool result")
        steps = [call, {"role": "tool", "name": "calc", "content": "x" * 200}] * bool(used)
        return [*steps, {"role": "assistant", "content": said, "reasoning_content": text * 9}]

    log = list(pair_log(spreading(" tool result" + " x" * 40), paying_for("tool result")))
    assert alarms_of(log) and not alarms_of(as_episodes(log, with_a_tool))
    silent = pair_log(becoming(lambda rng: "assistant: "))
    found = alarms_of(as_episodes(silent, lambda text: [{"role": "assistant", "content": text[11:]}]))
    assert list(found) == ["collapse_empty"]


def test_a_thought_that_the_prompt_began_is_no_part_of_the_answer():
    def write(rng, progress):
        return prose(rng, 60) + ("</think>" + prose(rng) if rng.random() < 0.2 + 0.8 * progress else "")

    log = list(pair_log(write, paying_for("</think>")))
    told = [(metrics, [line | {"open_thought": "<think>"} for line in pairs]) for metrics, pairs in log]
    assert "shorter" in alarms_of(log)["length"].evidence
    assert not any("shorter" in alarm.evidence for alarm in alarms_of(told).values())
