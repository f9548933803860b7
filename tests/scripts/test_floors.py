"""The oldest releases that `scripts/floors.py` would install, and one that nobody may."""

import runpy
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT

SCRIPT = runpy.run_path(ROOT / "scripts/floors.py")


def project(folder="."):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text("utf-8"))["project"]


def test_the_extras_for_users_are_pinned_too():
    extras = {"cluster": ["dask[distributed]>=2025.1"], "new": ["b>=2,<3"], "test": ["pytest"]}
    pins = SCRIPT["floors"]({"dependencies": ["a>=1.0,!=1.2"], "optional-dependencies": extras})
    assert pins == ["a==1.0", "dask[distributed]==2025.1", "b==2"]
    with pytest.raises(SystemExit, match="states no floor"):
        SCRIPT["floors"]({"dependencies": [], "optional-dependencies": {"new": ["b"]}})


def test_the_project_has_every_floor_and_the_tests_that_try_them():
    names = {Requirement(pin).name for pin in SCRIPT["floors"](project())}
    assert {"dask", "onnxscript", "opacus", "tensorboard", "torch"} <= names
    assert all((ROOT / path).exists() for path in SCRIPT["QUICK_TESTS"])


@pytest.mark.parametrize("folder", [".", "edge_client"])
def test_the_onnxruntime_that_crashes_on_a_pi_4_is_excluded(folder):
    allowed = {r.name: r.specifier for r in map(Requirement, project(folder)["dependencies"])}
    assert "1.21.0" not in allowed["onnxruntime"] and "1.21.1" in allowed["onnxruntime"]
