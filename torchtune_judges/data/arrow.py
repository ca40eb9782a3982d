"""Turns Arrow's rows, from parquet or from `datasets`, into those that JSON would give."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow


class Struct(dict[str, Any]):
    """An object from Arrow, which gives it the keys of all rows. Those that it never had are None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def without_padding(value: Any, is_padded: bool = False) -> Any:
    """Drops the nulls in Arrow's objects. With `is_padded`, it went through Arrow on its way to text."""
    if isinstance(value, dict):
        keeps_nulls = not (is_padded or isinstance(value, Struct))
        return {
            key: without_padding(one, is_padded)
            for key, one in value.items()
            if keeps_nulls or one is not None
        }
    return [without_padding(one, is_padded) for one in value] if isinstance(value, list) else value


def batch_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from _rows(batch.to_pylist(), batch.schema, json_is_text=True)


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """A data set keeps its format when it is saved, and would give arrays or frames, or hide columns."""
    return _rows(dataset.with_format(None), dataset.features.arrow_schema, json_is_text=False)


def _rows(rows: Iterable[dict[str, Any]], schema: Any, json_is_text: bool) -> Iterator[dict[str, Any]]:
    def convert(value: Any, kind: Any) -> Any:
        if getattr(kind, "extension_name", None) == "arrow.json":  # a `Json` feature
            return json.loads(value) if json_is_text and value is not None else value
        if pyarrow.types.is_struct(kind) and isinstance(value, dict):
            kinds = {field.name: field.type for field in kind}
            return Struct({key: convert(item, kinds.get(key, pyarrow.null())) for key, item in value.items()})
        if pyarrow.types.is_map(kind) and value is not None:
            return {key: convert(item, kind.item_type) for key, item in value}
        if pyarrow.types.is_nested(kind) and isinstance(value, list):
            return [convert(item, kind.value_type) for item in value]
        return value

    kinds = {field.name: field.type for field in schema}
    for row in rows:
        yield {name: convert(value, kinds[name]) for name, value in row.items()}
