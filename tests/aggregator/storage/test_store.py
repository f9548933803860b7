import numpy as np
import pytest
from support import LINEAR, same_weights, tiny
from torch import nn

import fedmq
from fedmq import InputError, Task
from fedmq_aggregator.model.global_model import GlobalModel
from fedmq_aggregator.storage import checkpoints
from fedmq_shared.state_dict import pack_state, unpack_state

NORMED = Task(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))


@pytest.fixture
def finished(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_STEPS", 4)
    monkeypatch.setattr(checkpoints, "STEP_BYTES_PER_CHECKPOINT_BYTE", 1000)

    def run(**settings):
        return tiny(task=NORMED, **{"out": tmp_path, "rounds": 10} | settings).simulate()

    return run


@pytest.mark.parametrize("codec", ["auto", "dense"])
def test_a_restart_rebuilds_the_same_bits_and_goes_on(finished, codec):
    first = finished(codec=codec, server_momentum=0.5)
    again = finished(codec=codec)
    assert same_weights(first.model, again.model) and first.summary == again.summary
    longer = finished(codec=codec, rounds=13).summary["rounds"]
    assert longer[:10] == first.summary["rounds"] and len(longer[12]["uploads"]) == 3


def test_old_files_are_pruned_and_a_damaged_checkpoint_costs_nothing(finished, tmp_path):
    first = finished()
    kept = sorted(path.name[7:-12] for path in (tmp_path / "checkpoints").glob("*checkpoint*"))
    assert kept == ["04-checkpoint", "08-checkpoint"]
    (tmp_path / "checkpoints/000000008-checkpoint.safetensors").write_bytes(b"")
    assert same_weights(first.model, finished().model)


def test_a_damaged_step_leaves_the_last_good_model(finished, tmp_path, caplog):
    finished()
    (tmp_path / "checkpoints/000000010-step.safetensors").write_bytes(b"")
    assert finished(rounds=12).accuracy > 0.9
    assert "version 9 of the model, the last good one" in caplog.text


def test_another_model_or_seed_is_refused_with_the_difference(finished, tmp_path):
    finished()
    with pytest.raises(InputError, match="seed is 1 now, but was 0"):
        finished(seed=1)
    with pytest.raises(InputError, match=r"tensor '0\.bias' is absent now"):
        tiny(out=tmp_path).simulate()


def test_a_damaged_database_gets_one_message(finished, tmp_path):
    (tmp_path / "run.sqlite").write_bytes(b"garbage" * 200)
    with pytest.raises(InputError, match=r"run\.sqlite is damaged"):
        finished()


def test_only_our_own_checkpoint_files_are_deleted(finished, tmp_path):
    finished(rounds=2)
    names = ["my-best.safetensors", "7-checkpoint.safetensors", "notes.part"]
    for name in names:
        (tmp_path / "checkpoints" / name).write_text("mine")
    finished()
    assert [(tmp_path / "checkpoints" / name).read_text() for name in names] == ["mine"] * 3


def test_a_resumed_run_has_the_screening_and_fedfa_state_of_one_that_never_stopped(tmp_path):
    def model():
        return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))

    def state_of(run):
        history, fedfa = run.model.history, run.pipeline.fedfa
        recent = [history.weights(version).vector for version in history.versions]
        rules = (
            run.pipeline.screen,
            run.pipeline.weighting,
            fedfa,
            run.tuner.rules()["controller"],
        )
        return pack_state(
            [history.trends, recent, fedfa.merged(), *(r.state_dict() for r in rules)]
        )

    federation = tiny(
        4, Task(model), (2, 8), rounds=14, augment="fedfa", bad=["echo:1"], out=tmp_path
    )
    with federation.simulation() as unbroken:
        unbroken.run()
    assert unbroken.server.run.pipeline.fedfa.merged()
    with federation.simulation() as resumed:
        np.testing.assert_equal(
            *(unpack_state(state_of(s.server.run)) for s in (resumed, unbroken))
        )


def test_an_interrupt_in_the_middle_of_a_step_saves_the_last_committed_model(tmp_path, monkeypatch):
    move = GlobalModel._move

    def interrupted(model, *step):
        move(model, *step)
        if model.version == 4:
            model.reported.vector[:] = 0
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GlobalModel, "_move", interrupted)
        tiny(out=tmp_path).simulate()
    saved = fedmq.load(tmp_path, LINEAR)
    assert len(saved.summary["rounds"]) == 3
    assert same_weights(saved.model, tiny(out=tmp_path, rounds=3).simulate().model)
