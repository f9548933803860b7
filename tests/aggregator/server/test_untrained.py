"""A run that accepts no update is a failure, which names its cause."""

import json

import pytest
import torch
from support import LINEAR, cli, tiny

from fedmq import FedmqError, Task
from fedmq.reporting import audit

DIVERGING = Task(LINEAR.model, lambda outputs, _: outputs.sum() * torch.nan)
NEVER = "random:0.000001"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": NEVER}, r"Every client skipped, client-\d by its own choice"),
        ({"daily_bytes": 1}, "within its --daily-bytes"),
        ({"bad": ["zero:3"]}, "The update of client-0 was screened: "),
        ({"slow": "3:1000", "deadline": 1}, "joined, but no update came in time"),
        ({"task": DIVERGING, "rounds": 1}, r"No client can train. See the log of client-\d"),
        ({"task": DIVERGING, "rounds": 1000}, "No client can train"),
    ],
    ids=["choice", "limit", "screened", "late", "failed", "failed again and again"],
)
def test_the_cause_is_named_the_folder_is_whole_and_devices_leave(tmp_path, settings, cause):
    with tiny(out=tmp_path, **settings).simulation() as simulation:
        with pytest.raises(FedmqError, match=cause):
            simulation.run()
        assert all(device.host.node.role.done for device in simulation.devices)
    assert 1 <= len(json.loads((tmp_path / "summary.json").read_text())["rounds"]) <= 6
    audit.verify(tmp_path)


def test_a_run_that_gave_up_goes_on_once_its_clients_can_train(tmp_path):
    with pytest.raises(FedmqError, match="No client can train"):
        tiny(task=DIVERGING, rounds=10, out=tmp_path).simulate()
    assert tiny(rounds=10, out=tmp_path).simulate().accuracy > 0.9


def test_a_site_at_which_nobody_trains_fails_with_the_cause():
    with pytest.raises(FedmqError, match="The update of client-2 was screened"):
        tiny(4, sites=2, bad=["zero:2"]).simulate()


def test_the_command_exits_with_1_and_one_message(tmp_path):
    flags = "--model", "mlp", "--clients", 2, "--rounds", 2, "--policy", NEVER, "--out", tmp_path
    done = cli("simulate", *flags)
    assert done.returncode == 1
    assert "no update was accepted" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
