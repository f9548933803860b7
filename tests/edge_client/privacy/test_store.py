"""One account for each device name: no restart, copy or crash lowers it, or lifts its budget."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live import aggregator, client
from stored import FIXTURES
from support import cli

from fedmq import InputError
from fedmq_client.interfaces import PrivateSteps
from fedmq_client.privacy.store import FILE, PrivacyStore
from fedmq_client.runtime.app import open_device
from fedmq_client.state_store import StateStore
from fedmq_shared.config.loading import resolve
from fedmq_shared.errors import FedmqError

ROUND = PrivateSteps(2.0, 0.1, 1)
OLDER = FIXTURES / "v2/private-client"
OLDER_STEPS = StateStore(OLDER).load("privacy")["history"][:, 2].sum()


def steps_of(account):
    with closing(account):
        account.claim()
    return sum(steps for *_, steps in account.history)


def budget_of(**flags):
    with open_device(resolve({"broker": "mqtt://127.0.0.1:1", "name": "pi"} | flags)) as (kept, _):
        return kept.privacy_budget


def spent_in(server):
    return server.result(60).summary["clients"][0]["epsilon"]


@pytest.mark.usefixtures("drivers")
def test_the_account_and_the_budget_follow_the_device(broker, tmp_path, monkeypatch):
    server = aggregator(broker, epsilon=1, rounds=1)
    client(broker, epsilon=9).result(60)
    totals = [spent_in(server)]
    for number, out in enumerate(("a", "b", "b"), 2):
        if number == 4:
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "new home"))
            (tmp_path / "b/aggregator.pub").unlink()
        shared = {"federation": f"f{number}"}
        server = aggregator(broker, epsilon=number, rounds=1, **shared)
        client(broker, out=tmp_path / out, **shared).result(60)
        totals.append(spent_in(server))
    assert totals == pytest.approx([1, 2, 3, 4], rel=0.02)
    account = PrivacyStore.of_device("pi", None)
    assert steps_of(account) == 4 and account.budget == (9, 1e-5)
    server = aggregator(broker, rounds=1)
    client(broker, epsilon=None).result(60)
    assert 4 < spent_in(server) <= 9


FOLDERS = st.sampled_from("abcd")
SESSIONS = st.tuples(st.just("spend"), st.lists(FOLDERS, min_size=1, max_size=2, unique=True))
COPIES = st.tuples(st.just("copy"), FOLDERS)


@settings(max_examples=25)
@given(st.lists(SESSIONS | COPIES, max_size=8))
def test_copies_that_meet_again_hold_each_round_once(events):
    with tempfile.TemporaryDirectory() as name:
        root, rounds = Path(name), 0
        for number, (kind, where) in enumerate(events):
            if kind == "spend":
                account = PrivacyStore([root / each for each in where])
                account.claim()
                account.add(ROUND, 1.0)
                rounds += 1
            elif (root / where).exists():  # the copy goes its own way
                shutil.copytree(root / where, root / str(number))
                copy = PrivacyStore([root / str(number)])
                copy.claim()
                copy.add(ROUND, 1.0)
                rounds += 1
        assert steps_of(PrivacyStore(list(root.iterdir()))) == rounds


def test_older_accounts_add_up_and_a_copy_of_one_counts_once(tmp_path, state_home):
    first, copy, other = (shutil.copytree(OLDER, tmp_path / name) for name in "abc")
    receipts = other / "receipts.jsonl"
    receipts.write_text(receipts.read_text().replace('"run":"', '"run":"0'))
    for federation in ("default", "devices", "lab"):
        (state_home / federation / "pi").mkdir(parents=True)
        shutil.copy(OLDER / FILE, state_home / federation / "pi")
    totals = [steps_of(PrivacyStore.of_device("pi", out)) for out in (first, copy, other, first)]
    assert totals == [count * OLDER_STEPS for count in (4, 4, 5, 5)]


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_while_accounts_are_taken_over_changes_no_total(
    writes, tmp_path, state_home, monkeypatch
):
    for folder in (tmp_path, state_home / "default/pi"):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(OLDER / FILE, folder)
    save, left = StateStore.save, [None] * writes

    def failing(*arguments):
        if not left:
            raise FedmqError("the power is gone")
        left.pop()
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(FedmqError, match="power"):
        patch.setattr(StateStore, "save", failing)
        steps_of(PrivacyStore.of_device("pi", tmp_path))
    assert steps_of(PrivacyStore.of_device("pi", tmp_path)) == 2 * OLDER_STEPS


def test_two_processes_of_one_name_cannot_both_spend(tmp_path):
    with closing(PrivacyStore.of_device("pi", tmp_path / "a")) as first:
        first.claim()
        with pytest.raises(InputError, match="Another process of this name"):
            budget_of(epsilon=3, out=tmp_path / "b", federation="other")
        assert budget_of(epsilon=3, name="another") == (3, 1e-5)


def test_the_owners_budget_stays_until_it_is_lifted(tmp_path):
    assert budget_of() is None
    assert budget_of(epsilon=2, delta=1e-7, out=tmp_path / "a") == (2, 1e-7)
    assert budget_of() == budget_of(out=tmp_path / "b") == (2, 1e-7)
    assert budget_of(epsilon=3) == budget_of(out=tmp_path / "a") == (3, 1e-7)
    assert budget_of(epsilon="none") is None
    assert budget_of(out=tmp_path / "b") is None


def test_lifting_a_budget_elsewhere_lifts_no_other(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
        for epsilon in (5, 6, "none"):
            budget_of(epsilon=epsilon, out=tmp_path / "a")
    budget_of(epsilon=2)
    assert budget_of(out=tmp_path / "a") == (2, 1e-5)


@pytest.mark.parametrize(("answer", "budget"), [(4, (4, 1e-5)), ("none", None)])
def test_an_older_account_waits_for_its_owners_word(answer, budget, tmp_path):
    out = shutil.copytree(OLDER, tmp_path / "pi")
    for flags in ({"out": out}, {}):
        with pytest.raises(InputError, match="--epsilon none"):
            budget_of(**flags)
    assert budget_of(epsilon=answer) == budget_of(out=out) == budget


@pytest.mark.usefixtures("needs_mosquitto")
def test_the_clients_of_a_local_run_have_accounts_of_their_own(tmp_path):
    budget_of(name="client-0", epsilon=0.5)
    done = cli("run", "--epsilon=3", "--clients=1", "--rounds=1", "--model=mlp", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert np.isclose(StateStore(tmp_path / "clients/client-0").load("privacy")["epsilon"], 3, 0.01)
    device = PrivacyStore.of_device("client-0", None)
    assert steps_of(device) == 0 and device.budget == (0.5, 1e-5)
