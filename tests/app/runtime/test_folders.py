"""The folder that --out names: a run or a client writes over nothing in it but its own files."""

import shutil

import pytest
from support import LINEAR, V1, blobs, tiny

import fedmq
from fedmq import InputError
from fedmq.local.launcher import open_launch
from fedmq.runtime.server_app import SIMULATED_KEY
from fedmq_shared.protocol.signatures import Signer


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != "lock"}


def run(folder):
    tiny(out=folder, rounds=1).simulate()


def client(folder):
    fedmq.run_client(LINEAR, data=blobs(30), broker="mqtt://127.0.0.1", out=folder, holdout=0.2)


@pytest.fixture(autouse=True)
def no_connection(monkeypatch):
    """A client that is not refused fails at once, instead of waiting for a broker."""
    monkeypatch.setattr("fedmq_client.runtime.app.LiveDriver", None)


@pytest.mark.parametrize("start", [run, client])
@pytest.mark.parametrize("name", ["settings.toml", "model.safetensors"])
def test_the_users_own_settings_and_weights_are_kept(tmp_path, start, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"write over its {name}"):
        start(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("name", ["settings.toml", "model.safetensors", "graph.onnx"])
def test_they_are_kept_in_a_folder_that_a_client_has_used_before(tmp_path, name):
    folder = shutil.copytree(V1 / "finished/clients/client-a", tmp_path / "state")
    (folder / name).write_text("threads = 1")
    with pytest.raises(InputError, match=f"write over its {name}"):
        client(folder)


def test_a_personal_model_is_kept_unasked_but_not_over_the_users_files(tmp_path, caplog):
    tiny(out=tmp_path, rounds=1).simulate()
    assert not list(tmp_path.glob("clients/*/model.safetensors"))
    first, *others = (tmp_path / "clients").iterdir()
    (first / "settings.toml").write_text("mine")
    tiny(out=tmp_path, rounds=2, fine_tune=1).simulate()
    assert all((folder / "model.safetensors").exists() for folder in others)
    assert (first / "settings.toml").read_text() == "mine" and "write over" in caplog.text


@pytest.mark.parametrize(
    ("start", "out", "cause"),
    [(run, "clients/client-a", "holds a client's state"), (client, ".", "holds a run")],
)
def test_a_run_and_a_client_keep_out_of_each_others_folders(tmp_path, start, out, cause):
    folder = shutil.copytree(V1 / "finished", tmp_path / "run")
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        start(folder / out)
    assert contents(folder) == before


def test_other_files_are_no_obstacle(tmp_path):
    (tmp_path / "notes.toml").write_text("mine")
    run(tmp_path)
    assert (tmp_path / "notes.toml").read_text() == "mine"


def is_private(path, top):
    """Whether no other user can reach it, from a `top` that all can."""
    return any(
        each.stat().st_mode & 0o077 == 0 for each in (path, *path.parents) if top in each.parents
    )


@pytest.mark.parametrize("before", ["nothing", "an older run", "the user's own file"])
def test_no_other_user_can_read_a_runs_files(tmp_path, before):
    folder = tmp_path / "run"
    if before == "an older run":
        run(folder)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
    elif before == "the user's own file":
        folder.mkdir(0o755)
        (folder / "notes.txt").touch(0o644)
    tiny(out=folder, rounds=2).simulate()
    files = [path for path in folder.rglob("*") if path.is_file()]
    readable = [path.name for path in files if not is_private(path, tmp_path)]
    assert readable == (["notes.txt"] if before == "the user's own file" else [])


def test_a_run_on_a_private_broker_needs_no_home_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file/state"))
    with open_launch(tiny(out=tmp_path / "run")) as launch:
        assert launch.server.public_key != Signer(SIMULATED_KEY, "default").public_key
