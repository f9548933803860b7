"""A large frozen body with a small trained head, as in LoRA."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from live import aggregator, url
from support import blobs, same_weights
from torch import nn

import fedmq

BODY_BYTES = 4 * 6 * 20_000


def task(body_seed=1):
    def model():
        body = nn.Linear(6, 20_000, bias=False).requires_grad_(False)
        body.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(body_seed))
        return nn.Sequential(body, nn.AdaptiveAvgPool1d(8), nn.Linear(8, 3))

    return fedmq.Task(model)


def bodies_sent(summary):
    return summary["bytes_down"] // BODY_BYTES


@pytest.mark.parametrize(
    "more", [{"holdout": 0.2}, {"codec": "dense"}, {"fine_tune": 1}, {"sites": 2}]
)
def test_devices_that_hold_the_body_never_download_it(more):
    shards = [blobs(60, seed) for seed in range(2)]
    run = {"rounds": 3, "policy": "always", "final_model": True} | more
    summary = fedmq.simulate(task(), clients=shards, validation=blobs(90), **run).summary
    assert bodies_sent(summary) == 0
    in_rounds = sum(row["bytes"] for row in summary["rounds"])
    assert summary["bytes_outside_rounds"] > 0
    assert (
        summary["bytes_up"] + summary["bytes_down"] == in_rounds + summary["bytes_outside_rounds"]
    )


def test_a_device_with_another_body_fetches_it_once_for_all_runs(broker, tmp_path):
    for expected in (1, 0):
        server = aggregator(broker, task(), keep_best=False)
        own = {"name": "pi", "broker": url(broker), "out": tmp_path, "policy": "always"}
        model = fedmq.run_client(task(2), data=blobs(60, 1), final_model=True, **own)
        result = server.result(60)
        assert bodies_sent(result.summary) == expected and same_weights(model, result.model)


def test_the_small_client_fetches_it_once(broker, tmp_path):
    data = blobs(60, 1)
    np.savez(tmp_path / "data.npz", x=data.values, y=data.labels)
    server = aggregator(broker, task(), holdout=0.2)
    edge = [sys.executable, "-c", "from fedmq_client.cli.edge import main; main()"]
    flags = [f"--broker={url(broker)}", f"--dataset={tmp_path / 'data.npz'}", "--policy=always"]
    subprocess.run([*edge, *flags], check=True)
    summary = server.result(60).summary
    assert bodies_sent(summary) == 1 and summary["clients"][0]["local_accuracy"] is not None


@pytest.mark.parametrize("codec", ["auto", "dense"])
def test_a_body_that_a_device_holds_does_not_count_against_its_daily_bytes(codec):
    run = {"rounds": 3, "policy": "always", "daily_bytes": BODY_BYTES // 4, "codec": codec}
    summary = fedmq.simulate(task(), clients=[blobs(60)], validation=blobs(90), **run).summary
    assert [row["uploads"] for row in summary["rounds"]] == [["client-0"]] * 3
