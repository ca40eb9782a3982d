"""Reading tool calls, under each chat template with tools that TRL's package collects."""

import json
import random
import re
import time

import pytest
from trl.chat_template_utils import add_response_schema

from tests.support.episodes import Stage
from tests.support.templates import NAMES, SPEC, tokenizer_for, trl_tokenizer, write_parrot
from tests.tiers import slow_except
from tests.tiny import write_classifier, write_tokenizer
from torchtune_judges.chat.transcript import transcript
from torchtune_judges.config.blocks import EnvironmentConfig
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.calls import Call
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.environments.formats import FORMATS
from torchtune_judges.errors import InputError
from torchtune_judges.rewards import get_model_reward


def note(
    text: str = "", size: int = 0, tags: list | None = None, extra: dict | None = None, on: bool = False
):
    """Takes a note.

    Args:
        text: Its text.
        size: Its size.
        tags: Its tags.
        extra: Anything else.
        on: Whether it counts.
    """
    return "noted"


TOOLS = EnvironmentSpec(EnvironmentConfig(tools=[f"{__name__}.note"])).schemas({})
ONE_OF_EACH = {
    "Hermes": "qwen2_5",
    "Llama 3": "llama3_1",
    "Mistral": "mistral_medium_3_5",
    "Qwen3.5": "qwen3_coder_v2",
    "GLM": "glm5",
    "Gemma 4": "gemma4_v5",
    "gpt-oss": "gptoss",
    "DeepSeek V3": "deepseekv3_v2",
    "DeepSeek V4": "deepseekv4_1_flash",
    "LFM2": "lfm2_v2",
    "LFM2 without escapes": "lfm2_2_5",
    "OLMo 3": "olmo3_instruct",
    "Muse": "muse_spark",
    "Inkling": "inkling",
}
# None of these is among those that a run tries at its start.
ARGUMENTS = [
    {"text": "\tdef f():\n\n\t\treturn {'a': \"b\"}  "},
    {"text": "007", "size": 12},
    {"text": "true", "on": True},
    {"text": "null"},
    {"text": "[1, 2]", "tags": ["1", 2.5, ["x"], False]},
    {"text": "a < b && <b>c</b> \\n 日本 😀"},
    {"text": "a <think> b"},
    {"extra": {"who": {"name": "O'Neil", "ids": [1, "2"]}}, "size": -1},
]


@pytest.fixture(scope="module")
def setup_of(tmp_path_factory):
    return lambda name: EpisodeSetup(SPEC, trl_tokenizer(name, tmp_path_factory.mktemp(name)), 1000)


def written(setup, *arguments):
    return setup.writer.as_written([Call("note", one) for one in arguments], TOOLS[0])


def read(setup, text, before=""):
    """The calls as JSON, in which True is not 1."""
    return [
        (call.name, json.dumps(call.arguments, sort_keys=True))
        for call in setup.reader.read(text, before, TOOLS)[1]
    ]


def noted(*arguments):
    return [("note", json.dumps(one, sort_keys=True)) for one in arguments]


ERROR = [("unknown", "null")]


def renders_calls(tokenizer):
    call = {
        "type": "function",
        "id": "abcdefghi",
        "function": {"name": "note", "arguments": {"text": "Needle"}},
    }
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        return "Needle" in tokenizer.render(chat, {"tools": TOOLS, "add_generation_prompt": False})
    except InputError:
        return False


@pytest.mark.slow
def test_every_template_that_writes_calls_gives_a_tool_the_arguments_that_were_written(tmp_path):
    working = []
    for name in NAMES:
        tokenizer = trl_tokenizer(name, tmp_path / name)
        if not renders_calls(tokenizer):
            continue
        setup = EpisodeSetup(SPEC, tokenizer, 1000)
        for arguments in ARGUMENTS:
            before, text = written(setup, arguments)
            cannot_say_it = setup.reader.format.lacks_escapes and re.search(
                r"['\\]", arguments.get("text", "")
            )
            assert read(setup, text, before) == (ERROR if cannot_say_it else noted(arguments)), name
        if setup.takes_parallel_calls:
            before, text = written(setup, *ARGUMENTS[1:4])
            assert read(setup, text, before) == noted(*ARGUMENTS[1:4]), name
        before, text = written(setup, {"tags": None, "extra": {"a": None}})
        assert read(setup, text, before) in (noted({"tags": None, "extra": {"a": None}}), ERROR), name
        working.append(name)
    assert len([name for name in working if "training" not in name]) == 77


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "glm4moe", "gptoss", "gemma4"])
def test_a_lenient_response_template_of_the_models_own_does_not_displace_ours(tmp_path, name):
    tokenizer = trl_tokenizer(name, tmp_path)
    add_response_schema(tokenizer.inner)
    setup = EpisodeSetup(SPEC, tokenizer, 1000)
    before, text = written(setup, ARGUMENTS[0])
    assert read(setup, text, before) == noted(ARGUMENTS[0])


def xml(body):
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


def lfm2(body):
    return f"<|tool_call_start|>[{body}]<|tool_call_end|>"


def hermes(body):
    return f"<tool_call>{body}</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_coder", xml("<parameter=text>\nhi\n<parameter=size>\n4\n</parameter>\n"), ERROR),
        (
            "qwen3_coder",
            xml("<parameter=text>\nhi\n</parameter>\n<parameter size>\n4\n</parameter>\n"),
            ERROR,
        ),
        ("qwen3_coder", xml("<parameter=size>1</parameter><parameter=size>2</parameter>"), ERROR),
        ("qwen3_coder", xml('{"size": 1}'), ERROR),
        (
            "qwen3_coder",
            xml("<parameter=text>a </tool_call> b</parameter>"),
            noted({"text": "a </tool_call> b"}),
        ),
        ("qwen3_coder", xml("<parameter=tags>['a', None]</parameter>"), noted({"tags": ["a", None]})),
        ("qwen3_coder", xml("<parameter=tags>[red, blue]</parameter>"), [("note", "null")]),
        ("qwen3_coder", xml("<parameter=size>3.0</parameter>"), noted({"size": 3})),
        (
            "glm5",
            hermes("note<arg_key>text</arg_key><arg_value>hi<arg_key>size</arg_key><arg_value>4</arg_value>"),
            ERROR,
        ),
        ("glm5", hermes("note<arg_key>text</arg_key>"), ERROR),
        (
            "qwen2_5",
            hermes('{"name": "note", "arguments": {"text": "</tool_call>"}}'),
            noted({"text": "</tool_call>"}),
        ),
        ("qwen2_5", hermes('{"name": "note", "size": 3}'), ERROR),
        ("qwen2_5", hermes('{"name": "note", "arguments": {}, "parameters": {"size": 3}}'), ERROR),
        ("qwen2_5", hermes("[]"), ERROR),
        ("qwen2_5", hermes('{"function": {"name": "note"}, "arguments": {"size": 1}}'), ERROR),
        ("qwen2_5", "No <think> tag. " + hermes('{"name": "note"}'), noted({})),
        ("qwen2_5", "<thinking>" + hermes('{"name": "note"}') + "</thinking>", []),
        ("qwen3_coder", "<tool_call><function=note><parameter=size>1</parameter>", ERROR),
        ("qwen3_coder", "<function=note><parameter=size>1</parameter></function>", noted({"size": 1})),
        ("qwen3_coder", xml("<parameter=tags>1,000</parameter>"), [("note", "null")]),
        ("qwen3_coder", xml("<parameter=size>12 # Main St</parameter>"), [("note", "null")]),
        ("qwen3_coder", xml("</function>\n<parameter=size>1</parameter>"), ERROR),
        ("lfm2_v2", lfm2("note(text='O''Neil')"), ERROR),
        ("lfm2_v2", lfm2('note(text="""a "b" c""")'), noted({"text": 'a "b" c'})),
        ("lfm2_2_5", lfm2(r"note(text = 'C:\new')"), ERROR),
        ("glm5", "Use the tag <tool_call>note", ERROR),
        ("llama3_1", '{"parameters": {"size": 1}, "name": "note"}', noted({"size": 1})),
        ("llama3_1", '<function=note>{"size": 1}</function>', ERROR),
        ("llama3_1", '{"name": "Bob", "age": 3}', []),
        (
            "lfm2_2_5",
            lfm2('note(text="a",size=1),note(text="b\nc")'),
            noted({"text": "a", "size": 1}, {"text": "b\nc"}),
        ),
        ("lfm2_2_5", lfm2(r'note(text="a\nb")'), ERROR),
        ("lfm2_2_5", lfm2("note(text='a' 'b')"), ERROR),
        ("lfm2_2_5", lfm2("note(text='f(a='x', b='y')')"), ERROR),
        ("qwen2_5", hermes(""), ERROR),
        ("qwen2_5", "<think>" + hermes('{"name": "note"}'), []),
        (
            "gemma4",
            '<|tool_call>call:note{text:<|"|><tool_call|><|"|>}<tool_call|>',
            noted({"text": "<tool_call|>"}),
        ),
        ("gemma4", '<|tool_call>call:note{text:<|"|>hi,size:4}<tool_call|>', ERROR),
        ("gemma4", "<|tool_call>note{size:4}<tool_call|>", ERROR),
        (
            "gptoss",
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"size": 3}',
            noted({"size": 3}),
        ),
        ("gptoss", '<|channel|>analysis to=functions.note code<|message|>{"size": 3}', noted({"size": 3})),
        (
            "gptoss",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant to=note<|message|>{}",
            noted({}),
        ),
        ("gptoss", "<|channel|>final<|message|>Write to=functions.note {}", []),
        ("gptoss", "<|channel|>commentary to=functions.note<|message|>size 3", ERROR),
        ("lfm2_v2", "<|tool_call_start|>[note('hi')]<|tool_call_end|>", ERROR),
        ("lfm2_v2", "<|tool_call_start|>[note(size=1, size=2)]<|tool_call_end|>", ERROR),
        ("lfm2_v2", "<|tool_call_start|>[note(size=exit())]<|tool_call_end|>", ERROR),
        ("lfm2_v2", "<|tool_call_start|>[note(**{'size': 1})]<|tool_call_end|>", ERROR),
    ],
)
def test_a_call_runs_as_written_or_is_an_error(setup_of, name, text, expected):
    assert read(setup_of(name), text) == expected


def test_what_is_said_around_calls_is_kept(setup_of):
    call = hermes('{"name": "note"}')
    message, _ = setup_of("qwen3").reader.read(f"Hm</think>First{call}Second{call}", "<think>\n", TOOLS)
    assert (message["reasoning_content"], message["content"]) == ("Hm", "First\nSecond")


def own_template(call):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


OWN_JSON = own_template("<run>{{ c.function | tojson }}</run>")
OWN_TAGS = own_template(
    "<run {{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<arg {{ k }}>{{ v if v is string else v | tojson }}</arg>{% endfor %}</run>"
)
TAG_FIELD = {
    "open_pattern": r"<run (?P<name>\w+)>",
    "content": "xml-inline",
    "transform": {"name": "{name}", "arguments": "{content}"},
}


def with_own_reader(template, field, folder):
    tokenizer = tokenizer_for(template, folder)
    fields = {"tool_calls": {"close": "</run>", "repeats": True, **field}, "content": {}}
    tokenizer.inner.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return EpisodeSetup(SPEC, tokenizer, 1000)


def test_an_unknown_format_needs_a_response_template_that_passes_the_round_trip(tmp_path):
    with pytest.raises(
        InputError, match=rf"tool calls of {re.escape(str(tmp_path))} .*<run>.*no known format"
    ):
        EpisodeSetup(SPEC, tokenizer_for(OWN_JSON, tmp_path), 1000)
    setup = with_own_reader(OWN_JSON, {"open": "<run>", "content": "json"}, tmp_path)
    before, text = written(setup, *ARGUMENTS[:2])
    assert read(setup, text, before) == noted(*ARGUMENTS[:2])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (r"\s*(?P<value>.*?)\s*", "indented text.* comes back as"),
        (r"(?P<value>.*?)", "lacks <arg text> runs with other arguments"),
    ],
)
def test_a_response_template_that_changes_arguments_is_refused(tmp_path, value, message):
    field = TAG_FIELD | {"content_args": {"tag_pattern": rf"<arg (?P<key>\w+)>{value}</arg>"}}
    with pytest.raises(InputError, match=message):
        with_own_reader(OWN_TAGS, field, tmp_path)


def test_a_chat_template_that_loses_part_of_an_argument_is_refused(tmp_path):
    call = '<tool_call>{{ c.function | tojson | replace("    ", " ") }}</tool_call>'
    with pytest.raises(InputError, match="read as Hermes, a call with indented text"):
        EpisodeSetup(SPEC, tokenizer_for(own_template(call), tmp_path), 1000)


CALL = '{"name": "double", "parameters": {"number": 1}}'


@pytest.mark.parametrize(
    ("name", "text", "stop", "result"),
    [
        ("llama3_1", f"<|python_tag|>[{CALL}, {CALL}]", "<|eom_id|>", "one call at a time"),
        ("llama3_2", f"{CALL}; {CALL}", "<|eot_id|>", "could not be read"),
        ("gptoss", " to=functions.double<|message|>{}<|end|>" * 2, "<|call|>", "error"),
        ("mistral_large_4", '[TOOL_CALLS]<b>[ARGS]{"number": 1}', "</s>", "no tool"),
        ("gemma4", "<|tool_call>call:double{number:4}<tool_call|>", "<|tool_response>", "8"),
        ("deepseekv3_v5", "<\uff5ctool\u2581call\u2581begin\uff5c>", "</s>", "could not be read"),
    ],
)
def test_the_model_sees_a_result_and_takes_another_turn(tmp_path, classifier, name, text, stop, result):
    folder = write_parrot(tmp_path / "model", name, [text, stop])
    prompt, completion = Stage(
        folder, tmp_path, {"tools": ["tests.agents.double"], "max_turns": 2}, rows=1
    ).play()[0]
    messages = completion.episode.messages
    assert completion.episode.num_turns == 2 and result in messages[1]["content"]
    reward = get_model_reward(str(classifier), 1, device="cpu")
    assert isinstance(
        reward([prompt.messages], [[*messages[:-1], {"role": "assistant", "content": "So"}]])[0], float
    )


def test_a_reward_model_whose_template_takes_one_call_can_score_two(tmp_path):
    write_classifier(tmp_path, "llama")
    write_tokenizer(tmp_path, own_template("{{ raise_exception('one at a time') if loop.index > 1 }}"))
    calls = [Call("note", {}).as_field()] * 2
    turns = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "assistant", "content": "So"},
    ]
    assert isinstance(get_model_reward(str(tmp_path), device="cpu")(["Q"], [turns])[0], float)


NOISE = [
    *"{}[]()<>\",:=\\\n\0 1é'",
    "NaN",
    "1e999",
    "null",
    "9" * 5000,
    '"\\ud800"',
    "[" * 900 + "]" * 900,
    "<think>",
]


def mangled(rng, text):
    """Drops, repeats, swaps or inserts a few of the text's tags, words and signs."""
    pieces = re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        here, there = rng.randrange(len(pieces)), rng.randrange(len(pieces))
        pieces[here] = rng.choice(["", "", pieces[here] * 2, pieces[there], pieces[here] + rng.choice(NOISE)])
    return "".join(pieces)[: rng.choice([None, None, None, rng.randrange(len(text))])]


def words(value):
    if isinstance(value, dict | list):
        return [
            word for item in (value.items() if isinstance(value, dict) else value) for word in words(item)
        ]
    return (
        words(list(value))
        if isinstance(value, tuple)
        else re.findall("[A-Z][a-z]+", value)
        if isinstance(value, str)
        else []
    )


@pytest.mark.parametrize("family", slow_except(list(ONE_OF_EACH), "Hermes", "Qwen3.5"))
def test_mangled_text_gives_no_exception_and_no_call_that_it_does_not_hold(setup_of, family):
    setup, rng = setup_of(ONE_OF_EACH[family]), random.Random(0)
    assert setup.reader.format is FORMATS[family]
    before, text = written(setup, {"text": "Alpha", "extra": {"Beta": "Gamma"}, "tags": ["Delta"], "size": 4})
    pieces = [*re.findall(r"<[^<>]*>|\[\w+\]|\w+", text), *NOISE]
    damaged = [mangled(rng, text) for _ in range(600)]
    noise = ["".join(rng.choices(pieces, k=rng.randint(0, 12))) for _ in range(300)]
    floods = [
        start + piece * (4000 // len(piece)) for piece in pieces for start in ("", text.partition("Alpha")[0])
    ]
    outcomes = set()
    for sample in [*damaged, *noise, *floods]:
        began = time.process_time()
        message, calls = setup.reader.read(sample, before, TOOLS)
        transcript([message]).encode()
        assert time.process_time() - began < 5, sample[:80]
        outcomes |= {call.arguments is None for call in calls}
        for call in (call for call in calls if call.arguments is not None and call.name == "note"):
            assert "note" in sample and all(word in sample for word in words(call.arguments)), sample
            # Nor does it run without something that was written within it.
            held = set(re.findall("Alpha|Beta|Gamma|Delta", sample.partition("note")[2]))
            lost = held - set(words(call.arguments)) - set(re.findall("[A-Z][a-z]+", transcript([message])))
            repeats_a_key = any(sample.count(key) > 1 for key in call.arguments)  # in JSON, the last counts
            assert len(calls) > 1 or sample not in damaged or repeats_a_key or not lost, sample
    assert outcomes == {True, False}
