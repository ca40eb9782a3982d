"""Writes a Hugging Face folder's config and tokenizer files, by copying those of the source model.

Saving them again through transformers would write keys that its older versions, and other readers, miss.
"""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torchtune_judges.storage.atomic import files_in
from torchtune_judges.storage.ownership import CONFIG_FILES

NOT_TOKENIZER = re.compile(r"config|generation_config|modeling_|\w*processor_")


def copy_config_files(
    source: Path, folder: Path, changes: Mapping[str, Any], stop_ids: Collection[int]
) -> None:
    """Copies all but the weights. It applies `changes` to config.json, and adds `stop_ids` as EOS tokens."""
    # A model with code of its own may import any of the files beside it.
    code = ["*.py"] if "auto_map" in read_json(source / "config.json") else []
    _copy(source, folder, CONFIG_FILES + code)

    config = {**read_json(folder / "config.json"), **changes}
    config.pop("quantization_config", None)  # the weights were dequantized as they were read
    # transformers 5 reads the first name, and most of version 4 the second.
    config["torch_dtype"] = config["dtype"]
    if isinstance(config.get("text_config"), dict):  # its dtype applies when the text model is loaded alone
        config["text_config"] = config["text_config"] | {key: config[key] for key in ("dtype", "torch_dtype")}
    _write_json(folder / "config.json", config)

    path = folder / "generation_config.json"
    token_keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    generation = read_json(path) if path.exists() else {key: config.get(key) for key in token_keys}
    known = as_ids(generation.get("eos_token_id"))
    if missing := sorted(set(stop_ids) - set(known)):
        _write_json(path, generation | {"eos_token_id": known + missing})


def copy_tokenizer(source: Path, folder: Path, class_name: str) -> None:
    """Copies the tokenizer into an adapter's folder, and records its class, as there is no config.json."""
    _copy(source, folder, [pattern for pattern in CONFIG_FILES if not NOT_TOKENIZER.match(pattern)])
    path = folder / "tokenizer_config.json"
    if not (config := read_json(path) if path.exists() else {}).get("tokenizer_class"):
        _write_json(path, config | {"tokenizer_class": class_name})


def _copy(source: Path, folder: Path, patterns: list[str]) -> None:
    for name in files_in(source, patterns):
        if "/" not in name or name.startswith("additional_chat_templates/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def with_legacy_rope_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys under which transformers 4 looks for what version 5 calls `rope_parameters`."""
    scaling = {key: value for key, value in keys["rope_parameters"].items() if key != "rope_theta"}
    is_scaled = scaling["rope_type"] != "default"
    older = {
        "rope_theta": keys["rope_parameters"]["rope_theta"],
        "rope_scaling": scaling if is_scaled else None,
    }
    return {**keys, **older}


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _write_json(path: Path, record: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
