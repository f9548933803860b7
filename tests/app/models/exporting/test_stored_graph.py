"""A folder predicts and exports without its author's code, and an export agrees with PyTorch."""

import csv
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from stored import output_of, working_copies

from fedmq import InputError
from fedmq.local.federation import Federation
from fedmq.models.exporting.export import export
from fedmq.models.exporting.stored_graph import graph_of
from fedmq.models.saved import load_deployed
from fedmq_shared.config.loading import resolve

NET = """
import torch
from torch import nn

open("ran", "w").close()

class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Tanh())
        self.one, self.two, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, outputs)
        self.two.weight = self.one.weight

    def forward(self, inputs):
        return self.head(self.two(self.one(self.body(inputs)).tanh()))

class Doubled(Net):
    def forward(self, inputs):
        return 2 * super().forward(inputs).squeeze()

class Branching(Net):
    def forward(self, inputs):
        return super().forward(inputs / 2 if inputs.max() > 1e6 else inputs)

class ThroughNumpy(Net):
    def forward(self, inputs):
        return super().forward(inputs / 2 if inputs.numpy().max() > 1e6 else inputs)

class ThroughList(Net):
    def forward(self, inputs):
        return super().forward(inputs / 2 if inputs.max().tolist() > 1e6 else inputs)

class Centring(Net):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(0))

class Frozen(Net):
    '''Exports as if the exporter had frozen a branch.'''
    def forward(self, inputs):
        is_far = not torch.compiler.is_exporting() and inputs.abs().max() > 8
        return super().forward(inputs / 2 if is_far else inputs)

class FrozenSize(Net):
    def forward(self, inputs):
        is_large = not torch.compiler.is_exporting() and len(inputs) > 8
        return super().forward(inputs / 2 if is_large else inputs)

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, windows):
        return self.head(self.lstm(windows.transpose(1, 2))[0][:, -1]).squeeze()

def detector():
    return Net(3)
"""
X = np.random.default_rng(0).normal([100, 0, 5], [20, 0.01, 1], (150, 3)).astype("f4")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(NET)
    rows = [f"{a},{b},{c},{'hot' if a > 100 else 'cold'}" for a, b, c in X]
    Path("readings.csv").write_text("\n".join(["heat,hum,wind,label", *rows]))


def federation(name="Net", **settings):
    given = {"dataset": "readings.csv", "model": f"mine.py:{name}", "out": "run", "rounds": 2}
    usual = {"clients": 2, "partition": "iid", "policy": "always"}
    return Federation.named(resolve(given | usual | settings))


def outputs(folder, model=None, inputs=X):
    return load_deployed(Path(folder), model)(torch.from_numpy(inputs)).detach().numpy()


def predicted(*arguments):
    return list(csv.DictReader(output_of("predict", *arguments).splitlines()))


def test_a_copied_folder_predicts_and_exports_with_no_code_on_a_plain_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = federation().simulate()
    by_code = predicted("run", "readings.csv", "--model=mine.py:Net")
    expected, net = outputs("run", "mine.py:Net"), runpy.run_path("mine.py")["Net"]()
    shutil.move("run", "copy")
    Path("mine.py").unlink()

    for row, wanted in zip(predicted("copy", "readings.csv"), by_code, strict=True):
        assert row["prediction"] == wanted["prediction"]
        assert float(row["probability"]) == pytest.approx(float(wanted["probability"]), abs=2e-4)
    output_of("export", "copy", "--out=m.onnx")
    onnx.checker.check_model("m.onnx", full_check=True)
    session = onnxruntime.InferenceSession("m.onnx")
    for count in (1, 4, 150):
        found = session.run(None, {"inputs": X[:count]})[0]
        np.testing.assert_allclose(found, expected[:count], atol=1e-5)
    output_of("export", "copy", "--out=m.safetensors")
    net.load_state_dict(safetensors.torch.load_file("m.safetensors"))
    assert torch.equal(net.two.weight, result.model.one.weight)


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("detector", {"task": "anomaly", "features": "heat,hum,wind"}, X),
        (
            "Recurrent",
            {"label": "heat", "features": "heat,hum,wind", "window": 5, "horizon": 1},
            X.reshape(-1, 5, 3).transpose(0, 2, 1).copy(),
        ),
    ],
)
def test_a_detector_and_a_forecast_are_stored_too(name, settings, inputs):
    federation(name, **settings).simulate()
    expected = outputs("run", f"mine.py:{name}", inputs)
    Path("mine.py").unlink()
    output_of("export", "run", "--out=m.onnx")
    exported = onnxruntime.InferenceSession("m.onnx").run(None, {"inputs": inputs})[0]
    for found in (exported, outputs("run", None, inputs)):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_graph_fits_the_weights_of_a_killed_run_and_the_code_of_a_resumed_one():
    with federation().simulation() as simulation:
        simulation.server.run.on_commit.append(
            lambda closed: closed.row["round"] == 1 and shutil.copytree("run", "killed")
        )
        simulation.run()
    assert not np.allclose(outputs("killed"), outputs("run"), atol=1e-4)
    np.testing.assert_allclose(outputs("killed"), outputs("killed", "mine.py:Net"), atol=1e-5)
    federation("Doubled", rounds=3).simulate()
    np.testing.assert_allclose(outputs("run"), outputs("run", "mine.py:Doubled"), atol=1e-5)
    federation("Branching", rounds=4).simulate()
    assert not Path("run/graph.onnx").exists()


def test_storing_changes_no_result_and_a_built_in_model_is_not_stored():
    kept, unkept = (federation(out=out).simulate().model for out in ("run", None))
    assert torch.equal(kept.head.weight, unkept.head.weight)
    federation(model="mlp", out="built-in").simulate()
    assert not Path("built-in/graph.onnx").exists()


@pytest.mark.parametrize("name", ["Branching", "ThroughNumpy", "ThroughList", "Centring"])
def test_a_model_that_has_no_graph_trains_and_then_needs_to_be_named(name, caplog):
    federation(name).simulate()
    assert caplog.text.count("cannot be stored as a graph") == 1
    with pytest.raises(InputError, match="name it yourself: --model"):
        load_deployed(Path("run"), None)
    assert len(predicted("run", "readings.csv", f"--model=mine.py:{name}")) == len(X)


@pytest.mark.parametrize("spec", ["mine.py:Net", "mine:Net", "./mine.py:Net", "own code"])
@pytest.mark.parametrize("name", ["own-model", "personal-client"])
def test_code_that_an_older_folder_names_is_not_run(spec, name):
    (folder,) = working_copies(f"v2/{name}")
    (folder / "settings.toml").write_text(f"model = '{spec}'")
    for arguments in (("predict", folder, "new-fans.csv"), ("export", folder, "--out=m.onnx")):
        with pytest.raises(InputError, match="never runs code that a folder names"):
            output_of(*arguments)
    assert not Path("ran").exists()


def with_external_data(model):
    tensor = model.graph.initializer[0]
    Path("run/other").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "other")
    tensor.ClearField("raw_data")


def with_custom_operator(model):
    model.graph.node[0].domain = "ai.onnx.contrib"


def with_unknown_tensor(model):
    model.ParseFromString(model.SerializeToString().replace(b"head.bias", b"unknown.b"))


@pytest.mark.parametrize(
    ("forge", "cause"),
    [
        (with_external_data, "external data"),
        (with_custom_operator, "another domain"),
        (with_unknown_tensor, "unknown"),
    ],
)
def test_a_graph_can_neither_read_files_nor_load_code(forge, cause):
    federation(rounds=1).simulate()
    model = onnx.load("run/graph.onnx")
    forge(model)
    Path("run/graph.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=f"graph.onnx.*{cause}"):
        output_of("export", "run", "--out=m.onnx")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Branching", "it branches on a tensor's values"),
        ("Frozen", "batch of 5, ONNX gives .* where PyTorch gives"),
        ("FrozenSize", "batch of 17, ONNX gives"),
    ],
)
def test_an_export_that_differs_from_pytorch_is_not_written(name, cause):
    federation(rounds=1).simulate()
    Path("m.onnx").write_text("an earlier export")
    with pytest.raises(InputError, match=cause):
        export(load_deployed(Path("run"), f"mine.py:{name}"), Path("m.onnx"), onnx=True)
    assert Path("m.onnx").read_text() == "an earlier export"


def test_export_follows_no_link_that_a_folder_brings():
    (folder,) = working_copies("v2/finished")
    (folder / "export.safetensors.part").symlink_to("../mine.py")
    output_of("export", folder)
    assert Path("mine.py").read_text() == NET


def test_a_compiled_model_is_traced_as_it_was_written():
    model, compiled = torch.nn.Linear(3, 2), []
    plain = graph_of(model, (3,))
    model.compile(backend=lambda graph, _: compiled.append(graph) or graph)
    assert graph_of(model, (3,)) == plain and not compiled
