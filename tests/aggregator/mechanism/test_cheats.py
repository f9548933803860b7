"""What cheats are paid, with validation data and without."""

import statistics
from dataclasses import replace

import pytest
from support import LINEAR, blobs, digits

import fedmq

FORCED = {"policy": "always", "rounds": 10, "clients": 10, "partition": "iid", "batch_size": 16}


def pay(federation):
    return [client["paid"] for client in federation.simulate().summary["clients"]]


def test_a_token_effort_earns_little():
    *honest, cheat = pay(digits(**FORCED, bad=["token:1"]))
    assert cheat < 0.2 * statistics.median(honest)


def test_sybils_together_earn_no_more_than_their_owner_would():
    truth = pay(digits(**FORCED))[-3]
    assert sum(pay(digits(**FORCED, bad=["sybil:3"]))[-3:]) < 1.1 * truth


@pytest.mark.parametrize("kind", ["zero", "noise", "echo"])
def test_fakes_are_screened_without_validation_data(kind):
    federation = digits(**FORCED | {"rounds": 15}, bad=[f"{kind}:1"])
    blind = replace(federation, bare_spec=replace(federation.bare_spec, validation=None))
    *honest, cheat = pay(blind)
    assert cheat < 0.1 * statistics.median(honest) < 0.2 * min(honest)


@pytest.mark.parametrize("validation", [blobs(90, 100), None], ids=["validation", "none"])
def test_an_echo_of_a_tiny_model_earns_little(validation):
    shares = [blobs(90, seed) for seed in range(8)]
    settings = {"policy": "always", "rounds": 30, "bad": "echo:1"}
    run = fedmq.simulate(LINEAR, clients=shares, validation=validation, **settings)
    *honest, cheat = (client["paid"] for client in run.summary["clients"])
    assert cheat < 0.1 * statistics.median(honest) < 0.2 * min(honest)


def test_an_echo_that_a_thin_upload_blurs_stays_screened():
    thin = {"rounds": 15, "density_down": 0.2, "density_up": 0.05}
    federation = digits(**FORCED | thin, bad=["echo:1"])
    blind = replace(federation, bare_spec=replace(federation.bare_spec, validation=None))
    *honest, cheat = pay(blind)
    assert cheat < 0.1 * statistics.median(honest) < 0.2 * min(honest)
