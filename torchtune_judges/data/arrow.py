"""Turns Arrow's rows, from parquet or from `datasets`, into those that JSON would give."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow

Converter = Callable[[Any], Any]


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
    converters = _converters(schema, json_is_text)
    return (_converted(row, converters) for row in rows)


def _converted(cells: dict[str, Any], converters: dict[str, Converter]) -> dict[str, Any]:
    return {name: converters[name](cell) if name in converters else cell for name, cell in cells.items()}


def _converters(fields: Iterable[Any], json_is_text: bool) -> dict[str, Converter]:
    return {field.name: _converter(field.type, json_is_text) for field in fields}


def _converter(kind: Any, json_is_text: bool) -> Converter:
    """Looks at a type once, since doing so for each cell takes longer than reading the file."""
    if getattr(kind, "extension_name", None) == "arrow.json" and json_is_text:  # a `Json` feature
        return lambda text: None if text is None else json.loads(text)
    if pyarrow.types.is_struct(kind):
        fields = _converters(kind, json_is_text)
        return lambda cell: Struct(_converted(cell, fields)) if isinstance(cell, dict) else cell
    if pyarrow.types.is_map(kind):
        convert = _converter(kind.item_type, json_is_text)
        return lambda pairs: None if pairs is None else {key: convert(item) for key, item in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        convert = _converter(kind.value_type, json_is_text)
        return lambda cell: list(map(convert, cell)) if isinstance(cell, list) else cell
    return lambda cell: cell
