"""Users' models in, and the trained model out."""

import json
import re
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from support import LINEAR, ROOT, blobs, completed, tiny
from torch import nn

import fedmq
from fedmq.local.federation import Federation
from fedmq.models.exporting.export import export
from fedmq.models.registry import named_task
from fedmq.models.saved import load_deployed, load_predictor
from fedmq_client.own_model.learner import hold_out
from fedmq_client.torch.image_augmentation import augment_images
from fedmq_shared.config.loading import resolve
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.prediction.files import predictions
from fedmq_shared.schema import Schema
from fedmq_shared.torch.metrics import score
from fedmq_shared.torch.model import TorchModel

X = np.random.default_rng(0).normal([100, 0], [20, 0.01], (400, 2))


def trained(folder, labels, **settings):
    rows = [f"{a},{b},{label}" for (a, b), label in zip(X, labels, strict=True)]
    (folder / "log.csv").write_text("\n".join(["heat,hum,label", *rows]))
    given = {"dataset": str(folder / "log.csv"), "out": folder / "run", "partition": "iid"}
    federation = Federation.named(resolve(given | {"clients": 2, "local_epochs": 3} | settings))
    return federation.simulate(), load_deployed(folder / "run", None)


def test_onnx_and_safetensors_give_the_runs_own_predictions(tmp_path):
    result, deployed = trained(tmp_path, np.where(X[:, 0] > 100, "=hot", "cold"))
    export(deployed, tmp_path / "m.onnx", onnx=True)
    export(deployed, tmp_path / "m.safetensors", onnx=False)
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        facts = json.loads(file.metadata()["fedmq"])
        assert torch.equal(file.get_tensor("1.weight"), result.model[1].weight)
    own = result.model(torch.tensor((X - facts["mean"]) / facts["spread"]).float()).detach()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_allclose(session.run(None, {"inputs": np.float32(X)})[0], own, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["fedmq"]) == facts
    assert (facts["classes"], facts["columns"]) == (["=hot", "cold"], ["heat", "hum"])

    (tmp_path / "new.csv").write_text("Today\nHUM;extra;Heat\n0,0;1;150\n\n;2;50,5\n")
    found = list(predictions(load_predictor(tmp_path / "run", None), tmp_path / "new.csv"))
    assert [(row["line"], row["prediction"]) for row in found] == [(3, "=hot"), (5, "cold")]


def test_a_regression_predicts_in_the_labels_units(tmp_path):
    result, _ = trained(tmp_path, 3 * X[:, 0] + 1000)
    (tmp_path / "new.csv").write_text("heat,hum\n110,0\n")
    (found,) = predictions(load_predictor(tmp_path / "run", None), tmp_path / "new.csv")
    assert found["prediction"] == pytest.approx(1330, abs=10) and result.test_accuracy > 0.98
    assert all(client["paid"] > 0 for client in result.summary["clients"])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(fedmq.InputError, match="no trained model"):
        load_deployed(tmp_path, None)
    tiny(out=tmp_path).simulate()
    with pytest.raises(fedmq.InputError, match="trained from Python"):
        load_deployed(tmp_path, None)


def test_each_device_gets_the_final_model_and_the_worst_served_shows(tmp_path):
    result = tiny(out=tmp_path, holdout=0.3).simulate()
    network = TorchModel(LINEAR, 0, "cpu", None)
    network.module.load_state_dict(result.model.state_dict())
    for index, client in enumerate(result.summary["clients"]):
        kept = safetensors.torch.load_file(tmp_path / f"clients/client-{index}/model.safetensors")
        assert torch.equal(kept["weight"], result.model.weight)
        training, held = hold_out(blobs(60, index), 0.3)
        assert client["examples"] == len(training) == 60 - len(held) and 15 <= len(held) <= 20
        assert client["local_accuracy"] == pytest.approx(score(network, held).accuracy)


def test_a_device_that_never_collects_does_not_hold_the_run_up():
    with tiny(final_model=True, holdout=0.3).simulation() as simulation:
        crash = simulation.devices[0].host.crash
        simulation.server.run.on_commit.append(lambda closed: closed.row["round"] == 3 and crash())
        simulation.run()
        scored_in = {name: r.round for name, r in simulation.server.run.evaluation.results.items()}
        assert scored_in["client-0"] <= 3 < scored_in["client-1"] and simulation.clock.now < 60


def test_balanced_accuracy_counts_every_class_alike():
    network = TorchModel(fedmq.Task(lambda: nn.Linear(1, 2)), 0, "cpu", None)
    network.module.load_state_dict({"weight": torch.tensor([[-1.0], [1]]), "bias": torch.zeros(2)})
    data = ArrayDataset(np.float32([[-1]] * 9 + [[1]]), np.array([0] * 8 + [1, 1]))
    assert score(network, data)[::2] == (pytest.approx(0.9), 0.75)


def test_a_task_brings_its_own_optimiser_metric_and_step():
    used = set()

    def step(model, inputs, labels, optimiser):
        used.add(type(optimiser))
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

    def metric(outputs, labels):
        return len(labels) + (outputs.argmax(1) == labels).float().mean()

    for parts in ({"step": step}, {"optimiser": torch.optim.Adam}):
        task = fedmq.Task(LINEAR.model, metric=metric, **parts)
        assert 90.9 < tiny(task=task).simulate().accuracy <= 91
    tiny(task=fedmq.Task(LINEAR.model, step=step, optimiser=torch.optim.Adam)).simulate()
    assert used == {torch.optim.SGD, torch.optim.Adam}


def test_a_torchvision_model_by_name_from_saved_weights_with_a_new_head(tmp_path):
    def task(classes, **settings):
        schema = Schema(kind="images", shape=(3, 32, 32), classes=tuple("abcdefg"[:classes]))
        return named_task(resolve({"model": "shufflenet_v2_x0_5"} | settings), schema)

    body, file = task(7).model().state_dict(), tmp_path / "body.safetensors"
    safetensors.torch.save_file(body, file)
    tuning = task(3, weights=file, trainable="fc")
    result = tiny(2, tuning, (3, 32, 32), rounds=1, screening=False).simulate()
    after = result.model.state_dict()
    assert [name for name in body if not torch.equal(body[name], after[name])] == [
        "fc.weight",
        "fc.bias",
    ]
    assert result.summary["bytes_up"] < 20_000
    torch.save(body, tmp_path / "body.pt")
    for settings, cause in (
        ({"weights": tmp_path / "body.pt"}, "can run code"),
        ({"trainable": "head"}, "no layer 'head'"),
        ({"model": "resnet19"}, "but 'resnet18'"),
    ):
        with pytest.raises(fedmq.InputError, match=cause):
            task(3, **settings).model()


@pytest.mark.parametrize("shape", [(3, 12, 12), (2, 16)])
@pytest.mark.parametrize("augment", ["fedfa+", "fedfa-k1", "align"])
def test_the_compact_model_learns_images_and_signals(shape, augment):
    schema = Schema(kind="arrays", shape=shape, classes=("a", "b", "c"))
    task = named_task(resolve({"model": "compact"}), schema)
    settings = {"augment": augment, "learning_rate": 0.03, "local_epochs": 3, "rounds": 4}
    assert tiny(2, task, shape, **settings).simulate().accuracy > 0.7


def test_the_signal_model_tells_faint_motions_apart_whatever_the_level_and_exports(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    turns = np.where(labels, 2, 8)[:, None, None] * np.arange(32) / 32 + rng.random((400, 2, 1))
    windows = (rng.normal(size=(400, 2, 1)) + 0.02 * np.sin(2 * np.pi * turns)).astype("f4")
    np.savez(tmp_path / "hum.npz", x=windows, y=labels)
    given = {"dataset": str(tmp_path / "hum.npz"), "out": tmp_path / "run", "partition": "iid"}
    settings = resolve(given | {"model": "compact", "clients": 2, "rounds": 12, "batch_size": 16})
    assert Federation.named(settings).simulate().test_accuracy > 0.95
    deployed = load_deployed(tmp_path / "run", None)
    export(deployed, tmp_path / "m.onnx", onnx=True)
    windows[0] = 1  # a stuck sensor
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": windows})[0]
    assert np.isfinite(exported).all()
    np.testing.assert_allclose(exported, deployed(torch.from_numpy(windows)).detach(), atol=1e-3)


def test_the_mirror_model_predicts_and_exports_alike_for_an_image_and_its_mirror(tmp_path):
    images = np.random.default_rng(0).normal(size=(60, 3, 8, 8)).astype("f4")
    np.savez(tmp_path / "photos.npz", x=images, y=np.arange(60) % 2)
    given = {"dataset": str(tmp_path / "photos.npz"), "out": tmp_path / "run", "partition": "iid"}
    settings = resolve(given | {"model": "compact-mirror", "clients": 2, "rounds": 2})
    Federation.named(settings).simulate()
    deployed = load_deployed(tmp_path / "run", None)
    export(deployed, tmp_path / "m.onnx", onnx=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    plain, mirrored, upturned = (
        session.run(None, {"inputs": batch[:5].copy()})[0]
        for batch in (images, images[..., ::-1], images[:, :, ::-1])
    )
    assert plain.shape == (5, 2)
    np.testing.assert_allclose(plain, mirrored, atol=1e-5)
    assert not np.allclose(plain, upturned, atol=1e-5)
    with pytest.raises(fedmq.InputError, match="takes images"):
        named_task(settings, Schema(kind="arrays", shape=(2, 16), classes=("a", "b"))).model()


def test_named_layers_replace_the_found_ones():
    task = fedmq.Task(lambda: nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(32, 3)))
    plain, named = (tiny(2, task, (2, 16), augment_layers=n).simulate().model for n in ("", "0"))
    assert not torch.equal(plain[2].weight, named[2].weight)
    with pytest.raises(fedmq.InputError, match="no layer '2' that yields feature maps"):
        tiny(2, task, (2, 16), augment_layers="2").simulate()


def test_images_are_shifted_and_flipped_each_by_itself():
    images = torch.zeros(200, 2, 10, 10)
    images[:, :, 5, 2] = 1
    for how, columns in (("shift", {1, 2, 3}), ("flip-shift", {1, 2, 3, 6, 7, 8})):
        dots = augment_images(images, None, how, np.random.default_rng(0))[0].nonzero()
        assert len(dots) == 400 and torch.equal(dots[::2, 2:], dots[1::2, 2:])
        assert (set(dots[:, 2].tolist()), set(dots[:, 3].tolist())) == ({4, 5, 6}, columns)


@pytest.mark.parametrize(
    ("example", "ending"),
    [
        ("own_model", r"accuracy=(0\.9|1\.0)"),
        ("sensor_table", "A shaking fan is worn"),
        ("forecast", "south house will be at 2[5-8] °C"),
        ("anomalies", r"line 1[23]\d\d; its anomaly flag is 1"),
        ("lora", r"before: [1-4]?\d%; after: (9\d|100)%"),
        ("fine_tune", r"accuracy=(0\.9|1\.0).* after \d{5} bytes"),
    ],
)
def test_the_examples_run(example, ending, tmp_path):
    file = ROOT / "examples" / f"{example}.py"
    done = completed([sys.executable, file], cwd=tmp_path)
    assert re.search(ending, done.stdout), done.stdout + done.stderr
    assert example != "own_model" or len(file.read_text().splitlines()) <= 15
