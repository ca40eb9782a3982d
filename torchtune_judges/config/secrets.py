"""Finds the secrets in a config, and gives the config in a form that may be stored or sent to a logger.

A value is secret if it came from the environment, or stands under a credential's name or in a URL's
credentials. `torchtune_judges.redaction` then removes it wherever else it turns up.
"""

import dataclasses
import enum
import os
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from omegaconf import DictConfig, OmegaConf

from torchtune_judges.redaction import MASK, redact, track_secret

# These are matched against names in snake case.
CREDENTIAL = re.compile(
    r"(^|_)((api|openai|anthropic|access|private|subscription|secret)_?keys?|secrets?|pass(word|wd|phrase)"
    r"|auth(orization)?|credentials?|cookies?|bearer|sig|(api|auth|access|hf|hub|bearer)_?tokens?)$"
)
CREDENTIAL_BLOCK = re.compile(r"auth|credentials|cookies|secrets|api_keys")  # all of whose values are secret
PERHAPS_CREDENTIAL = re.compile(r"(^|_)(keys?|token)$")
# What such a name holds when it is no credential, as in `answer_key: solution` or `stop_token: </think>`.
WORD_OR_TAG = re.compile(r"[a-z_. ]{0,24}|[A-Z][a-z]*|\W*|[<\[].*[>\]]|\d{1,6}")
URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_FIELD = re.compile(r"(?<=[?&;])([\w.-]+)=([^&;#\s]+)")
ENV_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
# A run must be able to say where its model came from, and where its files went.
PUBLIC_KEYS = ("output_dir", "pretrained")
PART_KEYS = {"_component_", "fn", "source"}  # a block with one is a component, whatever it is called
# What YAML can hold. A fork's field with any other default is left out.
PLAIN = (str, int, float, types.NoneType, dict, list, tuple, set, os.PathLike, enum.Enum)


class Reference(str):
    """Text in OmegaConf's syntax, with `${oc.env:NAME}` where a variable's value stood."""


# By resolved text. Like the environment, it belongs to the process, so it also covers copies of a config.
_REFERENCES: dict[str, Reference] = {}


def track_config_secrets(written: Mapping[str, Any], resolved: Mapping[str, Any]) -> None:
    """Tracks the secrets in a config and in the environment. `written` still has its `${...}`."""
    for name, value in os.environ.items():  # a tool may read these without the config naming them
        track_credentials(name, value)
    names = ENV_REFERENCE.findall("\n".join(text for _, text in _texts(written)))
    by_value = {os.environ[name]: name for name in names if os.environ.get(name)}
    values = re.compile(f"({'|'.join(map(re.escape, sorted(by_value, key=len, reverse=True))) or '(?!)'})")
    public = "\n".join(str(resolved.get(key)) for key in PUBLIC_KEYS)
    for text in {text for _, text in _texts(resolved)} - {text for _, text in _texts(written)}:
        if found := values.findall(text):
            parts = values.split(text)
            _REFERENCES[text] = Reference(
                "".join(f"${{oc.env:{by_value[p]}}}" if p in by_value else _escaped(p) for p in parts)
            )
        for value in found:
            if value not in public and not os.path.exists(value):
                track_secret(value, f"<${by_value[value]}>")
    for key, text in _texts(resolved):
        track_credentials(key, text)


def track_credentials(key: str, text: str) -> None:
    """Tracks whatever is a credential in this setting. Its `key` may be dotted."""
    if "${" in text:  # it is yet to be resolved
        return
    block, name = ["", *key.split(".")][-2:]
    is_named = _is_credential(name, text) or CREDENTIAL_BLOCK.fullmatch(block)
    if is_named and name not in PART_KEYS and not os.path.exists(text):
        track_secret(text)
        track_secret(text.removeprefix("Bearer ").removeprefix("Basic "))
    for user in URL_USER.findall(text):
        track_secret(unquote(user.partition(":")[2] or user))
    for name, value in URL_FIELD.findall(text):
        if _is_credential(name, value):
            track_secret(unquote(value))


def masked_settings(values: Mapping[str, Any]) -> dict[str, str]:
    """A message for each key whose value is a mask, as in a run's stored config."""
    texts = list(_texts(values))
    if any("</secret>" in text for _, text in texts):  # then it is a tag of the user's own
        return {}
    return {
        key: f"{key}: holds {MASK}, since a run does not store that value. Set it again. A value that is "
        "written as ${oc.env:NAME} is stored that way, and so needs no setting."
        for key, text in texts
        if MASK in text
    }


def public_config(value: Any, name: str = "") -> Any:
    """Parsed settings as plain data, without secrets. `name` is the key that they stand under."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {
            key: item
            for key, item in value.items()
            if isinstance(item, PLAIN) or dataclasses.is_dataclass(item)
        }
    if isinstance(value, dict):
        inherits = CREDENTIAL_BLOCK.fullmatch(name) and not value.keys() & PART_KEYS
        return {key: public_config(item, name if inherits else str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [public_config(item, name) for item in value]
    if isinstance(value, os.PathLike | enum.Enum):
        value = value.value if isinstance(value, enum.Enum) else os.fspath(value)
    if type(value) is int and _is_credential(name, str(value)):
        return MASK
    return _public_text(value, name) if isinstance(value, str) else value


def _public_text(text: str, name: str) -> str:
    written = _REFERENCES.get(text, text)
    if _is_credential(name, text) or name.lower() in ("key", "token"):
        masked = _unless_reference(written)
    else:
        masked = URL_USER.sub(lambda match: _unless_reference(match[0]), written)
        masked = URL_FIELD.sub(
            lambda m: f"{m[1]}={_unless_reference(m[2])}" if _is_credential(m[1], m[2]) else m[0], masked
        )
        masked = redact(masked)
    return Reference(masked) if isinstance(written, Reference) else masked


def _is_credential(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(
        CREDENTIAL.search(name) or (PERHAPS_CREDENTIAL.search(name) and not WORD_OR_TAG.fullmatch(value))
    )


def _unless_reference(text: str) -> str:
    """Literal text beside a reference may be the secret part."""
    return text if re.fullmatch(r"(Bearer |Basic )?(\$\{oc\.env:\w+\}:?)+", text) else MASK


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


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text and whole number in a config, with its dotted key. A list's items share one key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str) or type(value) is int:
        yield key, str(value)
