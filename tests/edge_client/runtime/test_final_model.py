"""A client's folder keeps the model of every run, and predicts with each without code."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from stored import FIXTURES, output_of, working_copies
from support import in_background

from fedmq.models.saved import load_deployed
from fedmq.runtime import clients
from fedmq.runtime.serving import serve
from fedmq_client.interfaces import TrainResult
from fedmq_client.own_model.personal import LocalLayers
from fedmq_client.runtime import joining
from fedmq_client.runtime.final_model import FinalModelKeeper
from fedmq_client.state_store import StateStore
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.model_files import load_schema
from fedmq_shared.schema import Schema
from fedmq_shared.storage.tensor_files import read_tensors
from fedmq_shared.tensors.layout import Layout, Slot, Weights

LAYOUT = Layout([Slot(name, "float32", (1,), "trained") for name in ("body.w", "head.w")])
ZERO = Weights(np.zeros(2, "f4"), {})


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def id_of(run):
    return bytes([run] * 4)


def train(folder, run):
    """Every file that a run writes holds its number."""
    layers = LocalLayers(LAYOUT, ["head"], StateStore(folder), id_of(run))
    layers.keep(ZERO, TrainResult(np.full(2, run, "f4"), {}, {}))


def finish(folder, run):
    description = resolve({"rounds": run}), Schema(kind="arrays", shape=(run,))
    keep = FinalModelKeeper(LAYOUT, folder, description, lambda _: bytes([run]))
    keep(Weights(np.full(2, run, "f4"), {}), None, id_of(run))


def models_in(folder):
    """The run of each model, by its folder. All of a model's files must be of that run."""
    found = {}
    for home in (file.parent for file in folder.rglob("model.safetensors")):
        run = read_tensors(home / "model.safetensors")["head.w"].item()
        assert load_schema(home).shape == (run,) == tuple((home / "graph.onnx").read_bytes())
        assert read_toml(home / "settings.toml")["rounds"] == run
        found[home.relative_to(folder).as_posix()] = run
    return found


def layers_in(folder):
    files = folder.rglob("personal.safetensors")
    return {f.parent.relative_to(folder).as_posix(): read_tensors(f)["own/head.w"] for f in files}


def test_every_run_is_kept_and_the_newest_lies_on_top(tmp_path):
    for run in (1, 2, 2, 3):
        train(tmp_path, run)
        finish(tmp_path, run)
    kept = {".": 3, "earlier/01010101": 1, "earlier/02020202": 2}
    assert models_in(tmp_path) == kept == layers_in(tmp_path)
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


def test_a_device_that_returns_to_a_run_has_its_layers_again(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 2)
    layers = LocalLayers(LAYOUT, ["head"], StateStore(tmp_path), id_of(1))
    assert layers.applied_to(ZERO).vector.tolist() == [0, 1]
    assert layers_in(tmp_path) == {"earlier/01010101": 1, "earlier/02020202": 2}


def test_a_model_from_python_inherits_no_schema_or_graph(tmp_path):
    finish(tmp_path, 1)
    FinalModelKeeper(LAYOUT, tmp_path, (resolve({}), None))(ZERO, None, id_of(2))
    assert load_schema(tmp_path) is None and not (tmp_path / "graph.onnx").exists()


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("steps", [(train, finish), (finish,)])
def test_a_crash_at_any_write_loses_and_mixes_nothing(tmp_path, monkeypatch, steps):
    def failing(call, writes_left):
        def write(*arguments):
            if next(writes_left) == 0:
                raise PowerCut
            call(*arguments)

        return write

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for writes in itertools.count():
        folder, writes_left = tmp_path / str(writes), itertools.count(writes, -1)
        train(folder, 1)
        finish(folder, 1)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", failing(os.replace, writes_left))
                patch.setattr(os, "unlink", failing(os.unlink, writes_left))
                for step in steps:
                    step(folder, 2)
        except PowerCut:
            assert 1 in models_in(folder).values() and 1 in layers_in(folder).values()
        else:
            break
        finish(folder, 2)
        assert models_in(folder) == {".": 2, "earlier/01010101": 1}
        assert layers_in(folder)["earlier/01010101"] == 1
    assert writes > 10


@pytest.mark.parametrize("has_layers", [True, False])
def test_the_model_that_the_last_release_stored_is_kept(has_layers):
    (folder,) = working_copies("v2/personal-client")
    names = ["model.safetensors", "schema.json", "settings.toml", "personal.safetensors"]
    if not has_layers:
        (folder / names.pop()).unlink()
    before = output_of("predict", folder, "new-fans.csv")
    train(folder, 2)
    finish(folder, 2)
    (earlier,) = (folder / "earlier").iterdir()
    stored = {name: (FIXTURES / "v2/personal-client" / name).read_bytes() for name in names}
    assert {file.name: file.read_bytes() for file in earlier.iterdir()} == stored
    assert output_of("predict", earlier, "new-fans.csv") == before


def test_an_unnamed_model_is_not_put_with_the_layers_of_another_run(tmp_path):
    train(tmp_path / "later", 1)
    (folder,) = working_copies("v2/personal-client")
    shutil.copy(tmp_path / "later/personal.safetensors", folder)
    finish(folder, 2)
    (model,) = folder.glob("earlier/*/model.safetensors")
    assert layers_in(folder) == {"earlier/01010101": 1} and model.parent.name != "01010101"


def test_both_clients_predict_with_each_runs_personal_model_and_no_code(broker):
    working_copies()
    usual = {"broker": str(broker.endpoint), "label": "state"}
    own_model = {"model": "net.py:factory"}
    for run in ("one", "two"):
        given = {"dataset": "none", "clients": 2, "rounds": 2, "fine_tune": 1, "out": run}
        server = in_background(serve, resolve(usual | own_model | given))
        device = usual | {"dataset": "fan-a.csv", "final_model": True, "policy": "always"}
        devices = [
            in_background(joining.join, resolve(device | {"name": "edge", "out": "edge"})),
            in_background(clients.join, resolve(device | own_model | {"name": "pc", "out": "pc"})),
        ]
        for each in (server, *devices):
            each.result(120)
    folders = [file.parent for name in ("edge", "pc") for file in Path(name).rglob("model.*")]
    assert len(folders) == 4
    inputs = np.random.default_rng(0).normal(size=(50, *load_schema(folders[0]).shape)).astype("f4")
    by_code = [load_deployed(f, "net.py:factory")(torch.from_numpy(inputs)) for f in folders]
    Path("net.py").unlink()
    for folder, expected in zip(folders, by_code, strict=True):
        assert output_of("predict", folder, "new-fans.csv").count("\n") == 13
        output_of("export", folder, "--out=m.onnx")
        (found,) = onnxruntime.InferenceSession("m.onnx").run(None, {"inputs": inputs})
        np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-4)
