"""Anomaly detection, from a table with no labels to scores and flags."""

import numpy as np
import onnxruntime
import pytest
from support import same_weights

from fedmq.local.federation import Federation
from fedmq.models import saved
from fedmq.models.exporting.export import export
from fedmq_shared import anomaly
from fedmq_shared.config.loading import resolve
from fedmq_shared.prediction.files import predictions


def write_pump(file, seed, *, labelled=True):
    """Three sensors that move together, except in a few rows."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(900, 1)) * [1, 2, -1] + rng.normal(0, 0.1, (900, 3))
    is_faulty = rng.random(900) < 0.03
    values[is_faulty, 0] += 4
    rows = np.c_[values, is_faulty] if labelled else values
    np.savetxt(file, rows, "%.3f", ",", header="a,b,c" + ",label" * labelled, comments="")
    return is_faulty


def detector(file, **settings):
    given = {"dataset": str(file), "task": "anomaly", "clients": 3, "rounds": 10}
    return Federation.named(resolve(given | settings)).simulate()


def test_the_roc_auc_counts_ties_as_half():
    scores, is_anomaly = np.array([1, 2, 2, 3, 0.5]), np.array([0, 0, 1, 1, 1], bool)
    assert anomaly.roc_auc(scores, is_anomaly) == pytest.approx((1.5 + 2 + 0) / 6)


def test_the_agreed_threshold_is_tukeys_fence_on_the_pooled_logarithms():
    parts = [np.exp(np.random.default_rng(n).normal(n, 1, 2000)) for n in range(3)]
    low, high = np.quantile(np.log(np.concatenate(parts)), [0.25, 0.75])
    found = anomaly.threshold([anomaly.histogram(part) for part in parts])
    assert found == pytest.approx(np.exp(high + 1.5 * (high - low)), rel=0.05)


def test_a_label_only_scores_and_the_detector_flags_new_faults(tmp_path):
    write_pump(tmp_path / "labelled.csv", 0)
    write_pump(tmp_path / "bare.csv", 0, labelled=False)
    scored = detector(tmp_path / "labelled.csv")
    assert scored.test_accuracy > 0.95 and scored.summary["test_metric"] == "ROC AUC"
    assert same_weights(detector(tmp_path / "bare.csv", out=tmp_path / "run").model, scored.model)

    is_faulty = write_pump(tmp_path / "new.csv", 1, labelled=False)
    deployed = saved.load_deployed(tmp_path / "run", None)
    rows = list(predictions(saved.load_predictor(tmp_path / "run", None), tmp_path / "new.csv"))
    flags = np.array([row["anomaly"] for row in rows], bool)
    assert flags[is_faulty].mean() > 0.9 and flags[~is_faulty].mean() < 0.05

    export(deployed, tmp_path / "pump.onnx", onnx=True)
    inputs = np.loadtxt(tmp_path / "new.csv", "f4", delimiter=",", skiprows=1)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "pump.onnx").run(None, {"inputs": inputs})
    np.testing.assert_allclose(scores[:, 0], [row["score"] for row in rows], rtol=1e-2, atol=1e-5)
