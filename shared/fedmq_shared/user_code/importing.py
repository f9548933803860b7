"""Imports what `file.py:name` or `package.module:name` refers to. This runs the user's code."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from fedmq_shared.errors import InputError

Objects = Mapping[str, object]
"""Plug-ins given in Python, by the text that stands for each in the settings."""


def import_named(spec: str, flag: str) -> Any:
    """The object that `spec` names. `flag` is the setting that it came from, for messages."""
    source, _, name = spec.rpartition(":")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot load {source}: {cause}. Check {flag}.") from error
    if not hasattr(module, name):
        raise InputError(f"{source} has no function or class {name!r}. Check {flag}.")
    return getattr(module, name)


def source_of(key: str, spec: str, objects: Objects) -> tuple[object, str]:
    """A plug-in's object, class or factory, and the `file.py:factory` that it came from."""
    if spec in objects:
        return objects[spec], ""
    if spec.startswith("python:"):
        raise InputError(
            f"The {key} {spec} was an object in a Python program. Pass it again as {key}=, or "
            f"name it as --{key} file.py:factory."
        )
    return import_named(spec, f"--{key}"), spec


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    sys.path.append(str(path.parent))  # for the file's own imports
    spec = importlib.util.spec_from_file_location(f"_fedmq_user_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
