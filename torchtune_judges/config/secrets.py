"""A config as it may be stored or sent to a logger: without passwords, keys or the environment's values."""

import dataclasses
import enum
import os
import re
import types
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

SECRET_KEY = re.compile(
    r"(^|[_-])((api|openai|anthropic|access|private|subscription)[_-]?key|secret([_-]key)?|password"
    r"|authorization|(api|auth|access|hf|hub)[_-]token)$|^(token|key)$",
    re.IGNORECASE,
)
# What YAML can hold. A fork's field with any other default is left out.
PLAIN = (str, int, float, types.NoneType, dict, list, tuple, set, os.PathLike, enum.Enum)


class Reference(str):
    """Text in OmegaConf's syntax, with `${oc.env:NAME}` where a variable's value stood."""


# By resolved text. Like the environment, it belongs to the process, so it also covers copies of a config.
_REFERENCES: dict[str, Reference] = {}


def remember_references(written: Any, resolved: Any) -> None:
    """Notes which texts of a config took something from the environment."""
    names = re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", "\n".join(_texts(written)))
    by_value = {os.environ[name]: f"${{oc.env:{name}}}" for name in names if os.environ.get(name)}
    values = re.compile(f"({'|'.join(map(re.escape, sorted(by_value, key=len, reverse=True))) or '(?!)'})")
    for text in filter(values.search, set(_texts(resolved)) - set(_texts(written))):
        _REFERENCES[text] = Reference(
            "".join(by_value.get(part) or _escaped(part) for part in values.split(text))
        )


def public_config(value: Any) -> Any:
    """Parsed settings as plain data, without the values of keys such as `api_key` or a URL's password."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {
            key: item
            for key, item in value.items()
            if isinstance(item, PLAIN) or dataclasses.is_dataclass(item)
        }
    if isinstance(value, dict):
        return {
            key: _masked(item)
            if isinstance(item, str) and SECRET_KEY.search(str(key))
            else public_config(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [public_config(item) for item in value]
    if isinstance(value, os.PathLike | enum.Enum):
        value = value.value if isinstance(value, enum.Enum) else os.fspath(value)
    if not isinstance(value, str):
        return value
    written = _REFERENCES.get(value, value)
    masked = re.sub(r"(?<=://)[^/@\s]+(?=@)", lambda match: _unless_reference(match[0]), written)
    return Reference(masked) if isinstance(written, Reference) else masked


def _masked(secret: str) -> str:
    return _unless_reference(_REFERENCES.get(secret, ""))


def _unless_reference(text: str) -> str:
    """Literal text beside a reference may be the secret part."""
    return text if re.fullmatch(r"(\$\{oc\.env:\w+\}:?)+", text) else "<secret>"


def public_omegaconf(settings: Any, resolvable: bool) -> DictConfig:
    """Only if `resolvable` do its references read the environment again. Loggers resolve what they get."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [literal(item) for item in value]
        if isinstance(value, Reference) and resolvable:
            return str(value)
        return _escaped(value) if isinstance(value, str) else value

    return OmegaConf.create(literal(public_config(settings)))


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
