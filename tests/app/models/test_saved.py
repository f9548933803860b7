"""A run's folder, read by `fedmq.load`, `export` and `predict`."""

import json
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from support import LINEAR, ROOT, command, same_weights, tiny
from torch import nn

import fedmq
from fedmq import InputError, Task
from fedmq.cli.inspecting import export


@pytest.fixture
def run(tmp_path):
    """A run that the first release stored."""
    return shutil.copytree(ROOT / "tests/fixtures/v1/finished", tmp_path / "run")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_released_run_loads_and_its_folder_is_only_read(run):
    before = contents(run)
    run.chmod(0o555)
    try:
        result = fedmq.load(str(run))
    finally:
        run.chmod(0o755)
    assert contents(run) == before and not result.model.training
    assert result.summary == json.loads((run / "summary.json").read_text())
    saved = safetensors.torch.load_file(run / "model.safetensors")
    assert all(torch.equal(value, saved[key]) for key, value in result.model.state_dict().items())


def tied_and_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    return model


def test_a_run_from_python_loads_with_its_task(tmp_path):
    result = tiny(task=Task(tied_and_lazy), out=tmp_path, rounds=2).simulate()
    loaded = fedmq.load(tmp_path, Task(tied_and_lazy))
    assert loaded.summary == result.summary and same_weights(loaded.model, result.model)
    with pytest.raises(InputError, match=r"fedmq.Task\(MyNet\)"):
        fedmq.load(tmp_path)
    with pytest.raises(InputError, match="Pass the task that the run was trained with"):
        fedmq.load(tmp_path, LINEAR)


class RandomFeatures(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.register_buffer("first", torch.randn(6, 8), persistent=False)
        self.second = torch.from_numpy(np.random.randn(8, 8).astype("f4"))

    def forward(self, inputs):
        return super().forward(inputs @ self.first @ self.second / 7)


def test_random_tensors_outside_the_state_dict_are_alike_everywhere(tmp_path):
    result = tiny(task=Task(RandomFeatures), out=tmp_path, seed=5).simulate()
    loaded, inputs = fedmq.load(tmp_path, Task(RandomFeatures)), torch.ones(1, 6)
    assert torch.equal(loaded.model(inputs), result.model(inputs))
    assert result.summary["test_accuracy"] > 0.8


def test_code_that_a_folder_names_is_not_run(run, tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (run / "settings.toml").write_text(f"model = '{tmp_path / 'net.py'}:Net'")
    with pytest.raises(InputError, match="not its code"):
        fedmq.load(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["summary.json", "model.safetensors"])
def test_a_damaged_file_is_named(run, name):
    (run / name).write_text("[")
    with pytest.raises(InputError, match=name):
        fedmq.load(run)


def exported(run, *flags):
    return CliRunner().invoke(export, [str(run), *map(str, flags)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["run.sqlite", "model.safetensors", "../fans.csv"])
def test_export_writes_over_neither_the_run_nor_its_data(run, name, monkeypatch):
    monkeypatch.chdir(run.parent)
    shutil.copy(ROOT / "tests/fixtures/v1/fans.csv", run.parent)
    before = contents(run.parent)
    with pytest.raises(InputError, match="another file"):
        exported(run, "--out", run / name)
    assert contents(run.parent) == before


def test_predict_does_not_append_to_its_input(run, tmp_path):
    file = shutil.copy(ROOT / "tests/fixtures/v1/fans.csv", tmp_path / "new.csv")
    before = file.read_bytes()
    with file.open("ab") as output:
        done = subprocess.run(command("predict", run, file), stdout=output, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"is an input" in done.stderr and file.read_bytes() == before


def test_an_onnx_file_holds_no_path_of_this_machine(run):
    exported(run, "--format", "onnx")
    content = (run / "export.onnx").read_bytes()
    assert b"fedmq" in content and b".py" not in content and bytes(ROOT) not in content


def test_onnx_export_from_code_names_the_extra_that_it_needs(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="the onnx extra"):
        exported(run, "--format", "onnx")
    assert exported(run).exit_code == 0


def test_the_version_is_the_installed_one():
    assert fedmq.__version__ == metadata.version("fedmq")
