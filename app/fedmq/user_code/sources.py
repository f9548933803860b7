"""Finds the source files of a user's code, without running any."""

import ast
from collections.abc import Iterator
from pathlib import Path


def source_files(spec: str) -> tuple[Path, list[Path]]:
    """The folder that a factory's code is imported from, and the files there that it can import.

    That is the folder of `file.py:factory`, or the working folder for `package.module:factory`.
    """
    source = spec.rpartition(":")[0]
    if source.endswith(".py"):
        file = Path(source).resolve()
        root, waiting = file.parent, [file] if file.is_file() else []
    else:
        root = Path.cwd()
        waiting = package_files(root, source)
    found: set[Path] = set()
    packages: set[str] = set()
    while waiting:
        file = waiting.pop()
        found.add(file)
        for package in set(_imported_packages(file)) - packages:
            packages.add(package)
            waiting += package_files(root, package)
    return root, sorted(found)


def package_files(root: Path, module: str) -> list[Path]:
    """The module, or the whole package, that importing `module` would find in `root`."""
    top = root / module.partition(".")[0]
    return sorted([*root.glob(f"{top.name}.py"), *top.rglob("*.py")])


def _imported_packages(file: Path) -> Iterator[str]:
    """The top-level names that a file imports, also within functions."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # whoever imports the file reports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
