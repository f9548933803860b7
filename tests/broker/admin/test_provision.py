"""Provisioning writes over nothing, and removes nothing, that it did not make."""

import shutil

import pytest

from fedmq_broker.admin import own_files
from fedmq_broker.admin.provision import provision, provision_site
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_shared.errors import InputError
from fedmq_shared.user_state import read_key, signer_for

HOST = {"host": ["localhost"]}


def contents(folder, pattern="*"):
    return {file: file.read_bytes() for file in folder.rglob(pattern) if file.is_file()}


def put(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("# the user's own")


def assert_refused(folder, cause, action):
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        action()
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["ca/ca.key", "ca/ca.crt", "lock", "testbed.toml"])
def test_a_folder_that_holds_anything_is_not_made_a_testbed(tmp_path, name):
    put(tmp_path / name)
    assert_refused(tmp_path, "Choose an empty folder", lambda: provision(tmp_path, HOST))


@pytest.mark.parametrize(
    "name",
    ["devices/b/device.key", "devices/a/device.toml", "broker/broker.key", "broker/mosquitto.conf"],
)
def test_a_file_that_the_user_put_in_a_testbed_or_edited_is_named(tmp_path, name):
    provision(tmp_path, HOST, ["a"])
    put(tmp_path / name)
    assert_refused(tmp_path, f"write over .*{name}", lambda: provision(tmp_path, {}, ["b"]))
    (tmp_path / name).unlink()
    assert provision(tmp_path, {}, ["b"]).devices == ["a", "b"]


def test_a_site_keeps_a_login_that_the_user_gave_it(tmp_path):
    site, root = tmp_path / "site", tmp_path / "root"
    provision(site, HOST)
    provision(root, HOST)
    put(site / "aggregator/upstream/device.key")
    assert_refused(site, "write over", lambda: provision_site(site, root, "site"))


@pytest.mark.parametrize("is_listed", [True, False])
def test_keys_stay_and_a_revoked_devices_folder_loses_only_our_files(tmp_path, is_listed):
    provision(tmp_path, HOST, ["a", "b", "c"])
    if not is_listed:  # as earlier releases left it
        (tmp_path / own_files.DIGESTS).unlink()
    keys = contents(tmp_path, "*.key")
    provision(tmp_path, {"host": ["localhost", "lab.local"]})
    assert contents(tmp_path, "*.key") == keys
    put(data := tmp_path / "devices/a/readings.csv")
    provision(tmp_path, {}, revoke=["a", "b"])
    assert list(data.parent.iterdir()) == [data] and not (tmp_path / "devices/b").exists()


def test_an_earlier_testbed_keeps_a_broker_key_from_another_authority(tmp_path):
    lab, other = tmp_path / "lab", tmp_path / "other"
    provision(lab, HOST)
    provision(other, HOST)
    (lab / own_files.DIGESTS).unlink()
    for name in ("broker.crt", "broker.key"):
        shutil.copy(other / "broker" / name, lab / "broker")
    assert_refused(lab, r"write over .*broker\.crt", lambda: provision(lab, {}))


def test_a_lost_authority_is_never_replaced(tmp_path):
    provision(tmp_path, HOST)
    (tmp_path / "ca/ca.crt").unlink()
    assert_refused(tmp_path, "Restore it", lambda: provision(tmp_path, {}))


@pytest.mark.parametrize("writes", [0, 1, 2, 3, 4, 9, 20, 23])
def test_the_same_command_finishes_one_that_was_interrupted(tmp_path, monkeypatch, writes):
    allowed, write = iter(range(writes)), own_files._write

    def write_until_interrupted(file, content):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(file, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own_files, "_write", write_until_interrupted)
        provision(tmp_path, HOST, ["a"])
    assert provision(tmp_path, HOST, ["a"]).devices == ["a"]
    assert len(set(contents(tmp_path, "ca.crt").values())) == 1
    assert Endpoint.parse("mqtts://localhost", tmp_path / "devices/a").authority
    assert "user a\n" in (tmp_path / "broker/acl").read_text()


def test_devices_are_given_the_key_that_their_aggregator_signs_with(tmp_path):
    def keys():
        trusted = read_key(tmp_path / "devices/pi/aggregator.pub")
        return trusted, signer_for("default", tmp_path / "aggregator").public_key

    provision(tmp_path, {"host": ["localhost"]}, ["pi"])
    own, users = keys()[0], signer_for("default", None).public_key
    provision(tmp_path, {}, ["other"])
    assert keys() == (own, own) and own != users
    (tmp_path / "aggregator/aggregator.key").unlink()  # as in a testbed of format 2
    provision(tmp_path, {})
    assert keys() == (users, users)
