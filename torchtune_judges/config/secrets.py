"""Finds the secrets in a config, and returns the config in a form that is safe to store or log.

A value is secret if it came from the environment, or stands under a credential's name or in a URL's
credentials. `torchtune_judges.redaction` then removes it wherever else it turns up.
"""

import enum
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtune_judges.config.settings import block_keys
from torchtune_judges.redaction import MASK, redact, track_secret

# These are matched against names in snake case.
CREDENTIAL = re.compile(
    r"(^|_)((api|openai|anthropic|access|private|subscription|secret)_?keys?|secrets?|pass(word|wd|phrase)|pwd"
    r"|auth(orization)?|credentials?|cookies?|bearer|sig|(api|auth|access|hf|hub|bearer)_?tokens?"
    r"|web_?hook(_?url)?)(_\d+|_value)?$"
)
CREDENTIAL_BLOCK = re.compile(r"auth|credentials|cookies|secrets|api_keys")  # all of whose values are secret
PERHAPS_CREDENTIAL = re.compile(r"(^|_)(keys?|token)(_\d+|_value)?$")
# Values that are not credentials despite such a name, as in `answer_key: solution` or `stop_token: </think>`.
WORD_OR_TAG = re.compile(r"[a-z_. ]{0,24}|[A-Z][a-z]*|\W*|[<\[].*[>\]]|\d{1,6}")
URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_FIELD = re.compile(r"(?<=[?&;])([\w.-]+)=([^&;#\s]+)")
# Credentials inside a string: in a header, a connection string, a flag or a query, or with a known prefix.
WITHIN_TEXT = re.compile(
    r"(?:\b(?:Bearer|Basic) |\b(?:password|pwd)=|--(?:api-key|token|password)[ =]|[?&]\w+=(?=[\w%+/-]{20})"
    r"|\b(?=(?:sk-|hf_|gh[po]_|github_pat_|xox[bp]-|AIza)[\w-]{16}))((?=[^\s&]*\d)[^\s&;\"']+)"
)
# A run must be able to say where its model came from, where its files went, and what chose the best.
PUBLIC_KEYS = ("output_dir", "pretrained", "eval.keep_best")
PART_KEYS = {"_component_", "fn", "source"}  # a block with one is a component, whatever it is called
# What YAML can hold. A fork's field with any other default is left out.
YAML_TYPES = (str, int, float, types.NoneType, dict, list, tuple, set, os.PathLike, enum.Enum)

ENV_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
WHOLE_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)\s*(?:,[^{}]*)?\}")
MARK = re.compile(r"ENVxSTART(\w+?)ENVxEND")


def track_config_secrets(written: Mapping[str, Any], resolved: Mapping[str, Any]) -> None:
    """Tracks the secrets in a config and in the environment. `written` still has its `${...}`."""
    for name, value in os.environ.items():  # a tool may read these without the config naming them
        if not re.fullmatch(r"[a-z]{,16}", value):  # such as the password "postgres"
            track_credentials(name, value)
    texts = list(texts_in(resolved))
    public = "\n".join(text for key, text in texts if key in PUBLIC_KEYS or key.endswith("_component_"))
    for name, text in texts_from_environment(written, resolved):
        if (value := os.environ[name]) in text and value not in public and not os.path.exists(value):
            track_secret(value, f"<${name}>")
    for key, text in texts:
        track_credentials(key, text)


def track_credentials(key: str, text: str) -> None:
    """Tracks any credential in this setting. `key` may be dotted."""
    if "${" in text:  # not resolved yet
        return
    block, name = ["", *key.split(".")][-2:]
    is_named = _is_credential(name, text) or CREDENTIAL_BLOCK.fullmatch(block)
    if is_named and name not in PART_KEYS and not os.path.exists(text):
        track_secret(text)
        track_secret(text.removeprefix("Bearer ").removeprefix("Basic "))
    for value in WITHIN_TEXT.findall(text):
        track_secret(value)
    for user in URL_USER.findall(text):
        track_secret(unquote(user.partition(":")[2] or user))
    for name, value in URL_FIELD.findall(text):
        if _is_credential(name, value):
            track_secret(unquote(value))


def masked_settings(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns an error for each key whose value is masked, as in a run's stored config."""
    texts = list(texts_in(values))
    if any("</secret>" in text for _, text in texts):  # then it is a tag of the user's own
        return {}
    return {
        key: f"{key}: holds {MASK}, since a run does not store that value. Set it again. A value that is "
        "written as ${oc.env:NAME} is stored that way, and so needs no setting."
        for key, text in texts
        if MASK in text
    }


def public_config(value: Any, name: str = "") -> Any:
    """Returns parsed settings as plain data, without secrets. `name` is their key in the config."""
    return _as_plain(value, name, _public_text)


def without_credentials(value: Any) -> Any:
    """Works like `public_config`, but keeps other values from the environment. Use it only to compare."""
    return _as_plain(value, "", lambda text, name: MASK if _is_credential(name, text) else redact(text, MASK))


def _as_plain(value: Any, name: str, show: Callable[[str, str], str]) -> Any:
    if (keys := block_keys(type(value))) is not None:
        items = ((key, getattr(value, key)) for key in keys)
        value = {key: one for key, one in items if isinstance(one, YAML_TYPES) or block_keys(type(one))}
    if isinstance(value, dict):
        inherits = CREDENTIAL_BLOCK.fullmatch(name) and not value.keys() & PART_KEYS
        return {key: _as_plain(item, name if inherits else str(key), show) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_plain(item, name, show) for item in value]
    if isinstance(value, os.PathLike | enum.Enum):
        value = value.value if isinstance(value, enum.Enum) else os.fspath(value)
    if type(value) is int and _is_credential(name, str(value)):
        return MASK
    return show(value, name) if isinstance(value, str) else value


def _public_text(text: str, name: str) -> str:
    written = as_written(text)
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
    """Masks the text unless it has only `${oc.env:...}` references. Any literal part may be the secret."""
    return text if re.fullmatch(r"(Bearer |Basic )?(\$\{oc\.env:\w+\}:?)+", text) else MASK


def public_omegaconf(settings: Any, resolvable: bool) -> DictConfig:
    """Returns the public config. Loggers resolve what they get, so references work only if `resolvable`."""

    def literal(text: str) -> str:
        return str(text) if isinstance(text, Reference) and resolvable else escaped(text)

    return OmegaConf.create(map_texts(public_config(settings), literal))


class Reference(str):
    """Text in OmegaConf's syntax, with `${oc.env:NAME}` where a variable's value stood."""


# Keyed by resolved text. It is global, like the environment, so it also covers copies of a config.
_REFERENCES: dict[str, Reference] = {}


def as_written(text: str) -> str:
    return _REFERENCES.get(text, text)


def texts_from_environment(
    written: Mapping[str, Any], resolved: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yields each variable's name with each string that may hold its value, and fills `_REFERENCES`."""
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
    """Yields each string and integer in a config, with its dotted key. A list's items share one key."""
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
    """Returns the resolved config, with a marker in place of each environment variable that is set."""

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
