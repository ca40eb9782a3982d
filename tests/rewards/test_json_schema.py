import json
import socket

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.blocks import rewarded
from torchtune_judges.data.bundled import BUNDLED
from torchtune_judges.errors import InputError
from torchtune_judges.rewards import json_schema_reward

PERSON = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}, "kids": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["age"],
    "$defs": {"age": {"type": "number", "multipleOf": 0.5}},
}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (' {"age": 1, "kids": [{"age": 0.5}]}\n', 1),
        ('```json\n{"age": 1}\n```', 1),
        ('<think>{"age": "x"}</think>{"age": 1}', 1),
        ('<think>{"age": 1}', 0),
        ('{"age": 1, "kids": [{}]}', 0),
        ('Sure: {"age": 1}', 0),
        ('{"age": 1}{"age": 1}', 0),
        ("{'age': 1}", 0),
        ('{"age": "x", "age": 1}', 0),
        ('{"age": NaN}', 0),
        ('{"age": 1e999}', 0),
        ('{"age": ' + "9" * 5000 + "}", 0),
        ('{"age": 1, "kids": [' * 400 + "]}" * 400, 0),
        ("[" * 100_000, 0),
        ("", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_json_that_fits_gets_1_and_no_answer_raises(answer, expected):
    assert json_schema_reward([answer] * 2, [PERSON, json.dumps(PERSON)]) == [expected] * 2


@pytest.mark.parametrize(
    ("schema", "fits", "does_not"),
    [
        (DRAFT_4, "2", "1"),
        (DRAFT_4 | {"$schema": "https://json-schema.org/draft-04/schema#"}, "2", "1"),
        ({"multipleOf": 0.01}, "19.99", "19.995"),
        (str({"type": "string", "nullable": True}), '"a"', "1"),
        ('{"const": null, "example": null}', "null", "0"),
        (DRAFT_7 | {"dependencies": {"a": {"type": "object"}, "b": ["a"]}}, '{"a": 1}', '{"b": 1}'),
        pytest.param(
            {"patternProperties": {r"^(a|aa)+$": False}},
            "{}",
            f'{{"{"a" * 60}!": 1}}',
            marks=pytest.mark.slow,
        ),
        ({"const": None}, "null", "0"),
        ({"const": {"a": None}}, '{"a": null}', "{}"),
        ({"properties": {"a": {"enum": [None], "default": None}}}, '{"a": null}', '{"a": 0}'),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, '{"type": "null"}', '{"type": 1}'),
    ],
)
def test_other_schemas(schema, fits, does_not):
    assert json_schema_reward([fits, does_not], [schema] * 2) == [1, 0]


def test_schemas_mean_the_same_after_parquet_has_padded_them():
    schemas = [
        {"properties": {"a": {"const": 1}}, "required": ["a"]},
        {"properties": {"a": {"type": "string"}, "enum": {"type": "null"}}, "maxProperties": 1},
        {"properties": {"a": {"enum": [2, 3]}, "default": {"type": "null"}}},
        {"properties": {"a": {"description": "Any."}, "const": {"minimum": 2}}},
    ]
    answers = ['{"a": 1}', '{"a": "x"}', '{"enum": 1}', '{"const": 1}', "{}", '{"a": null}']
    for schema, padded in zip(schemas, pyarrow.array(schemas).to_pylist(), strict=True):
        assert padded != schema
        assert json_schema_reward(answers, [padded] * 6) == json_schema_reward(answers, [schema] * 6)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "no valid schema: at \\$.type"),
        ("{'type'", "is not JSON"),
        (None, "a schema is an object"),
        ({"title": "string", "year": "integer"}, "any JSON would fit"),
        ({"name": "f", "description": "A tool.", "parameters": PERSON}, "any JSON would fit"),
        ({"items": {"$ref": "#/other"}, "other": {"type": "int"}}, "does not lead to a schema"),
        (DRAFT_4 | {"patternProperties": {"(": {}}}, "pattern .* is invalid"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "not within the schema"),
        ({"$ref": "#/required", "required": ["a"]}, "does not lead to a schema"),
        ({"$ref": "#"}, "in a circle"),
    ],
)
def test_a_bad_schema_is_refused_by_its_rows_number(new_run, schema, message):
    rows = [{"prompt": "a", "schema": PERSON}, {"prompt": "b", "schema": schema}]
    with pytest.raises(InputError, match=f'row 2: the column "schema".*{message}'):
        new_run(rows=rows, judge=rewarded(valid="torchtune_judges.rewards.json_schema_reward")).recipe()


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "own.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        for schema in (
            {"$ref": f"{url}a.json"},
            {"$id": url, "items": {"$ref": "a.json"}},
            {"$ref": "#/hidden", "hidden": {"items": {"$ref": (tmp_path / "own.json").as_uri()}}},
        ):
            with pytest.raises(InputError, match="nothing is fetched"):
                json_schema_reward(["[1]"], [schema])
        assert json_schema_reward(["1"], [{"$schema": url, "type": "integer"}]) == [1]
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_bundled_schema_takes_only_its_own_facts():
    row = next(iter(BUNDLED["bundled:records"]()))
    assert row["prompt"] == "The age of Ana: 19. The pets of Ana: 1. Keys: name, age, pets."
    answers = [json.dumps({"name": "Ana", "age": age, "pets": 1}) for age in (19, "19", 20)]
    assert json_schema_reward(answers, [row["schema"]] * 3) == [1, 0, 0]
