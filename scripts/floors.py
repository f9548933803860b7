"""Tests fedmq against the oldest release of each dependency, the extras' too, that it allows.

    python3 scripts/floors.py FOLDER [pytest arguments]

It makes a virtual environment in FOLDER, or updates the one there. PyTorch takes several GB.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FOR_DEVELOPERS = ("bench", "dev", "fuzz", "test")
QUICK_TESTS = (  # between them, they use every dependency
    "tests/shared",
    "tests/broker/mqtt",
    "tests/broker/admin",
    "tests/edge_client/torch",
    "tests/app/cluster",
    "tests/aggregator/graphs",
    "tests/app/models",
    "tests/app/reporting",
    "tests/app/runtime/test_results.py",
    "tests/system/test_commands.py",
)


def floors(project: Mapping[str, Any]) -> list[str]:
    """Each requirement of fedmq and of the extras for users, pinned to its lower bound."""
    requirements = list(project["dependencies"])
    for extra, more in project["optional-dependencies"].items():
        if extra not in FOR_DEVELOPERS:
            requirements += more
    pins = []
    for requirement in requirements:
        bound = re.match(r"([\w.-]+(?:\[.*\])?)>=([\d.]+)", requirement)
        if bound is None:
            sys.exit(f"{requirement} states no floor. Write it as NAME>=VERSION.")
        pins.append(f"{bound[1]}=={bound[2]}")
    return pins


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    folder, pins = Path(sys.argv[1]).resolve(), floors(project)
    venv.create(folder, with_pip=True, upgrade_deps=True)  # old packages meet today's setuptools
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    print("Installing", *pins, flush=True)
    install = [str(python), "-m", "pip", "install", "--quiet", "-e", ".[test]", *pins]
    test = [str(python), "-m", "pytest", *(sys.argv[2:] or QUICK_TESTS)]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(test, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
