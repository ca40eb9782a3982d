"""Finds the texts of a config that came from `${oc.env:NAME}`, so that they can be stored in that form."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

ENV_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
WHOLE_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)\s*(?:,[^{}]*)?\}")
MARK = re.compile(r"ENVxSTART(\w+?)ENVxEND")


class Reference(str):
    """Text in OmegaConf's syntax, with `${oc.env:NAME}` where a variable's value stood."""


# By resolved text. Like the environment, it belongs to the process, so it also covers copies of a config.
_REFERENCES: dict[str, Reference] = {}


def as_written(text: str) -> str:
    return _REFERENCES.get(text, text)


def texts_from_environment(
    written: Mapping[str, Any], resolved: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Each variable with a text that may have come from it. It notes how to store those texts."""
    names = {
        name for _, text in texts_in(written) for name in ENV_REFERENCE.findall(text) if os.environ.get(name)
    }
    if not names:
        return
    by_value = {os.environ[name]: name for name in sorted(names)}
    values = re.compile(f"({'|'.join(map(re.escape, sorted(by_value, key=len, reverse=True)))})")
    marked = {_unmarked(text): text for _, text in texts_in(_without_variables(written))}
    for text in {text for _, text in texts_in(resolved)} - {text for _, text in texts_in(written)}:
        if text in marked:
            parts = MARK.split(marked[text])
            found = parts[1::2]
        else:  # it went through a resolver such as oc.decode
            parts = values.split(text)
            found = parts[1::2] = [by_value[value] for value in parts[1::2]]
        if found:
            _REFERENCES[text] = Reference(
                "".join(
                    f"${{oc.env:{part}}}" if index % 2 else escaped(part) for index, part in enumerate(parts)
                )
            )
        yield from ((name, text) for name in found)


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text and whole number in a config, with its dotted key. A list's items share one key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from texts_in(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for before, item in pairwise([None, *value]):  # as in ["--api-key", "..."]
            flag = re.fullmatch(r"--([\w-]+)", str(before))
            yield from texts_in(item, f"{key}.{flag[1]}" if flag else key)
    elif isinstance(value, str) or type(value) is int:
        yield key, str(value)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))


def _without_variables(written: Mapping[str, Any]) -> dict[str, Any]:
    """The resolved config, with a mark in place of each variable that is set."""

    def mark(match: re.Match[str]) -> str:
        return f"ENVxSTART{match[1]}ENVxEND" if os.environ.get(match[1]) else match[0]

    values = {}
    config = OmegaConf.create(map_texts(dict(written), lambda text: WHOLE_REFERENCE.sub(mark, text)))
    for key in config:
        with suppress(OmegaConfBaseException):
            value = config[key]
            values[str(key)] = (
                OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            )
    return values


def _unmarked(text: str) -> str:
    return MARK.sub(lambda match: os.environ[match[1]], text)
