"""A forecast starts from the last value, and its preprocessing travels with it."""

import numpy as np
import onnxruntime
import pytest
from support import cli

from fedmq.local.federation import Federation
from fedmq.models.exporting.export import export
from fedmq.models.saved import load_deployed, load_predictor
from fedmq_aggregator.graphs.exporter import export_graphs
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.records import made_up_examples
from fedmq_shared.prediction.files import predictions

TOTALS = (5000 + np.cumsum(0.6 + 0.3 * np.sin(np.arange(600) / 4))).round(3)
RUN = {"label": "total", "window": 6, "horizon": 1, "clients": 2, "policy": "always"}
NET = """from torch import nn
def net(): return nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
"""


def meter(file, totals):
    file.write_text("t;total\n" + "".join(f"{n};{total}\n" for n, total in enumerate(totals)))
    return file


@pytest.fixture(scope="module", params=["mlp", "own"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meter")
    (folder / "net.py").write_text(NET)
    file = meter(folder / "log.csv", [f"{total:.3f}".replace(".", ",") for total in TOTALS])
    model = "mlp" if request.param == "mlp" else f"{folder / 'net.py'}:net"
    given = {"dataset": str(file), "decimal": "comma", "model": model, "out": folder / "run"}
    result = Federation.named(resolve(RUN | given | {"rounds": 10})).simulate()
    return folder / "run", result.summary


def test_a_running_total_is_forecast_better_than_by_its_last_value(run):
    errors = run[1]["test_metrics"]
    assert errors["rmse"] < errors["last_value_rmse"] / 2 and run[1]["test_examples"] == 114


def test_predict_reads_with_the_runs_decimal_mark(run, tmp_path):
    file = meter(tmp_path / "new.csv", [f"{n}00,500" for n in range(1, 7)])
    assert 500 < float(cli("predict", run[0], file).stdout.split(",")[-1]) < 700


def test_an_export_fills_gaps_as_predict_does(run, tmp_path):
    totals = TOTALS[:30].copy()
    totals[[7, 8, 9, 20]] = np.nan
    deployed = load_deployed(run[0], None)
    found = [
        row["prediction"]
        for row in predictions(load_predictor(run[0], None), meter(tmp_path / "a.csv", totals))
    ]
    export(deployed, tmp_path / "model.onnx", onnx=True)
    inputs = np.lib.stride_tricks.sliding_window_view(totals, 6)[:, None].astype("f4")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": inputs})
    np.testing.assert_allclose(outputs[0][:, 0], found, atol=0.01)


def test_weights_bring_the_scaling_of_their_run(run, tmp_path):
    deployed = load_deployed(run[0], None)
    export(deployed, tmp_path / "copy.safetensors", onnx=False)
    other = {"dataset": str(meter(tmp_path / "a.csv", (3 * TOTALS).round(2)))}
    for weights in (run[0] / "model.safetensors", tmp_path / "copy.safetensors"):
        schema = Federation.named(resolve(RUN | other | {"weights": weights})).spec.schema
        for key in ("mean", "spread", "label_mean", "label_spread", "change"):
            assert getattr(schema, key) == getattr(deployed.schema, key)


@pytest.mark.parametrize("model", ["mlp", "cnn", "compact"])
@pytest.mark.parametrize("has_data", [True, False])
def test_the_small_client_can_train_a_forecast(tmp_path, model, has_data):
    given = {"dataset": str(meter(tmp_path / "a.csv", TOTALS)), "model": model}
    spec = Federation.named(settings := resolve(RUN | given)).spec
    sample = spec.validation if has_data else made_up_examples(spec.schema)
    assert export_graphs(spec.task, sample, settings.config, fedfa=True)


def test_made_up_windows_take_usual_steps_where_labels_vary_less_than_inputs(tmp_path):
    spec = Federation.named(resolve(RUN | {"dataset": str(meter(tmp_path / "a.csv", TOTALS))})).spec
    schema = spec.schema.model_copy(update={"label_spread": 1.0})
    made_up = made_up_examples(schema, 1000)
    past = made_up.values[:, 0] * schema.spread[0] + schema.mean[0]
    steps = np.diff(np.column_stack([past, made_up.labels + schema.label_mean]))
    assert steps.std(0) == pytest.approx(schema.change, rel=0.1)
