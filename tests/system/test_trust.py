"""Devices on a broker with no ACL, which anyone may use to announce a run."""

import subprocess
import sys

import pytest
from support import command, eventually, started

from fedmq_shared.protocol.signatures import Signer

EDGE = [sys.executable, "-c", "from fedmq_client.cli.edge import main; main()"]
STRANGER = bytes(range(32))
STRANGERS_KEY = Signer(STRANGER, "default").public_key.hex()


@pytest.fixture
def aggregator(broker, tmp_path):
    (tmp_path / "stranger").mkdir()
    (tmp_path / "stranger/aggregator.key").write_text(STRANGER.hex())

    def start(name, *, is_stranger=False):
        flags = [f"--broker={broker.endpoint}", "--model=mlp", "--rounds=1", "--clients=1"]
        flags += ["--policy=always", f"--out={tmp_path / name}"]
        if is_stranger:
            flags.append(f"--credentials={tmp_path / 'stranger'}")
        return started(command("aggregator", *flags), stdout=subprocess.PIPE)

    return start


def test_a_standing_device_serves_its_users_runs_and_no_strangers(broker, aggregator, tmp_path):
    device, log = [*EDGE, f"--broker={broker.endpoint}", "--name=pi"], tmp_path / "log"
    with log.open("w") as file, started([*device, "--stay"], stderr=file):
        with aggregator("first") as run:
            assert run.wait(120) == 0
        with aggregator("foreign", is_stranger=True) as run:
            assert STRANGERS_KEY in run.stdout.readline()
            eventually(lambda: f"--aggregator-key {STRANGERS_KEY}" in log.read_text())
            assert run.poll() is None
        with aggregator("second") as run:
            assert run.wait(120) == 0
    with aggregator("foreign", is_stranger=True) as run:
        refused = subprocess.run([*device, f"--out={tmp_path / 'new'}"], capture_output=True)
        assert refused.returncode == 2 and STRANGERS_KEY.encode() in refused.stderr
        subprocess.run([*device, f"--aggregator-key={STRANGERS_KEY}"], check=True)
        assert run.wait(120) == 0


def test_a_site_refuses_a_root_with_another_key(broker, aggregator, tmp_path):
    flags = [f"--broker={broker.endpoint}", f"--upstream={broker.endpoint}", "--federation=north"]
    (tmp_path / "above").mkdir()
    (tmp_path / "above/aggregator.pub").write_text("ab" * 32)
    flags += [f"--upstream-credentials={tmp_path / 'above'}", f"--out={tmp_path / 'site'}"]
    with aggregator("root", is_stranger=True):
        site = subprocess.run(command("site", *flags), capture_output=True, text=True)
    assert site.returncode == 2 and f"--aggregator-key {STRANGERS_KEY}" in site.stderr
