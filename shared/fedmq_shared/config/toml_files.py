"""Reads and writes TOML files, in bounded time and memory."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedmq_shared.config.checking import shown
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing
from fedmq_shared.text import decoded

MAX_FILE = 2**20
MAX_KEY_PARTS = 16

# tomllib takes time and memory by the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_KEY_PARTS}}}")


def read_toml(file: Path) -> dict[str, Any]:
    """Read any TOML file of ours, with its keys in plain form."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE:
        raise InputError(f"{file} is over 1 MiB, too large for settings. Check the path.")
    text = decoded(content, file)
    if _LONG_KEY.search(text):
        raise InputError(f"{file} has a key of over {MAX_KEY_PARTS} dotted parts. Shorten it.")
    try:
        return plain_keys(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {str(error)[-200:]}. Write one key = value a line, "
            'with text in "".'
        ) from None
    except RecursionError:
        raise InputError(f"{file} nests lists or tables too deeply. Flatten them.") from None
    except ValueError:
        raise InputError(f"{file} has a number with too many digits. Shorten it.") from None


def write_toml(file: Path, values: Mapping[str, Any]) -> None:
    """Replace `file` in one step. Unset values are left out, since TOML has no null."""
    with replacing(file) as stream:
        tomli_w.dump({key: value for key, value in values.items() if value is not None}, stream)


def plain_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell keys as the code does, at any depth: `Data-Dir` is `data_dir`."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        spelled = key.strip().lower().replace("-", "_")
        if spelled in plain:
            raise InputError(f"{shown(key)} is given twice, in different spellings. Keep one.")
        plain[spelled] = _plain(key, value)
    return plain


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(key, item) for item in value]
    if isinstance(value, int) and value.bit_length() > 64:  # TOML's own limit
        raise InputError(f"{shown(key)} has a number with too many digits. Shorten it.")
    return plain_keys(value) if isinstance(value, dict) else value
