"""Takes the prompts out of one of torchtune's preference or instruction data sets."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torchtune_judges.components import Block, build
from torchtune_judges.data.columns import ColumnMapper
from torchtune_judges.data.dataset import PromptDataset
from torchtune_judges.data.rows import RowReader
from torchtune_judges.errors import InputError
from torchtune_judges.needs import Needs

if TYPE_CHECKING:
    from torchtune_judges.environments import EnvironmentSpec
    from torchtune_judges.models import ChatTokenizer


def build_dataset(
    block: Block,
    tokenizer: "ChatTokenizer",
    required_columns: Mapping[str, str],
    key: str = "dataset",
    environment: "EnvironmentSpec | None" = None,
) -> PromptDataset:
    """The prompts that a config's `dataset` block names, with the `environment`'s tools."""
    if environment is None:
        return _build(block, tokenizer, required_columns, key)
    dataset = _build(block, tokenizer, Needs.of_all([required_columns, environment.required_columns]), key)
    for part in getattr(dataset, "parts", {"": dataset}).values():
        part.tools = environment.schemas
    return dataset


def _build(
    block: Block, tokenizer: "ChatTokenizer", required_columns: Mapping[str, str], key: str
) -> PromptDataset:
    try:
        built = build(block, key, tokenizer, required_columns=required_columns)
    except OSError as error:
        raise InputError(f"{key}: {block['_component_']} could not read its source: {error}") from None
    if isinstance(built, PromptDataset) or hasattr(built, "prompt_hashes"):
        return built
    if not hasattr(built, "_message_transform"):
        raise InputError(
            f"{key}: {block['_component_']} gives no prompts. Use torchtune_judges.data.prompt_dataset, or "
            "one of torchtune's preference, chat or instruction data sets with packed: false."
        )
    mapper = ColumnMapper({**required_columns, "prompt": "the run"}, {})
    reader = RowReader(mapper, "{prompt}", {}, old_rules=False, cue=None, needs=Needs(required_columns))
    dataset = PromptDataset(reader.entries(_rows(built, block["_component_"])), tokenizer, [], {}, None)
    dataset.column_digests, dataset.row_keys = reader.column_digests, reader.row_keys
    if not len(dataset):
        raise InputError(f"{key}: {block['_component_']} holds no prompt.")
    return dataset


def _rows(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    """It has no public way to give messages, but torchtune's last release will not change."""
    for number, row in enumerate(dataset._data, start=1):
        origin = f"{name}, row {number}"
        try:
            sides = dataset._message_transform(row)
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{origin}: {type(error).__name__}: {error}") from None
        messages = sides["chosen"] if "chosen" in sides else sides["messages"]
        if any(message.contains_media for message in messages):
            raise InputError(f"{origin}: a prompt is text, and this one has an image.")
        yield origin, {**row, "prompt": [{"role": m.role, "content": m.text_content} for m in messages]}
