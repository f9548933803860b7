import numpy as np
import pytest

from fedmq_aggregator.model.global_model import GlobalModel
from fedmq_client.model.replica import Replica
from fedmq_shared.compression.codecs import CODECS, LowRank
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.messages import PATCH, Model
from fedmq_shared.tensors.layout import Layout, Slot, Weights
from fedmq_shared.tensors.packing import unpack_tensors

SIZE = 20_000
LAYOUT = Layout(
    [Slot("w", "float32", (SIZE,), "trained"), Slot("base", "float32", (500,), "frozen")]
)


def noise(seed):
    return np.random.default_rng(seed).standard_normal(SIZE, np.float32)


def model_of(codec="auto", **rates):
    return GlobalModel(
        LAYOUT, Weights(noise(999), {}, {"base": noise(998)[:500]}), CODECS[codec], **rates
    )


def fetch(replica, model, capabilities=(PATCH,)):
    download = model.distributor.download(replica.version, capabilities)
    parts = download.form, download.vector, download.buffers, b""
    if frozen := model.distributor.frozen_for(replica.frozen_digest):
        replica.hold_frozen(unpack_tensors(frozen))
    replica.advance(Model(1, model.version, model.digest, *parts))
    return download


@pytest.mark.parametrize("codec", ["auto", "int8", "dense"])
def test_clients_that_skip_still_hold_the_same_bits(codec):
    model, replicas = (
        model_of(codec, momentum=0.5, average_decay=0.5),
        {gap: Replica(LAYOUT) for gap in (1, 3, 20)},
    )
    for version in range(1, 41):
        model.advance(noise(version) / 50, {}, 0.02)
        for replica in (replica for gap, replica in replicas.items() if version % gap == 0):
            fetch(replica, model)
            assert replica.weights.vector.tobytes() == model.public.vector.tobytes()


@pytest.mark.parametrize("capabilities", [[PATCH], []])
def test_low_rank_steps_reach_every_kind_of_client_bit_for_bit(capabilities):
    layout = Layout([Slot("w", "float32", (100, 200), "trained")])
    model, replica = GlobalModel(layout, Weights(noise(0), {}), LowRank()), Replica(layout)
    fetch(replica, model, capabilities)
    for version in range(1, 10):
        update = np.outer(noise(version)[:100], noise(version)[-200:]).ravel() / 50
        assert model.advance(update, {}, 0.02).patch.factors
        if version % 3 == 0:
            size = fetch(replica, model, capabilities).size
            assert replica.weights.vector.tobytes() == model.public.vector.tobytes()
            assert (size < 2000) == (capabilities == [PATCH])
    assert fetch(Replica(layout), model).size < layout.dense_bytes / 2


def test_a_step_finer_than_the_weights_does_not_spoil_a_catch_up():
    model, replica = model_of("int8"), Replica(LAYOUT)
    model.master.vector[:] = model.public.vector
    fetch(replica, model)
    for update in (-model.public.vector, noise(0) / 2**30):
        model.advance(np.where(np.arange(SIZE) < 500, update, 0), {}, 1.0)
    assert fetch(replica, model).form == "catch-up"
    assert replica.weights.vector.tobytes() == model.public.vector.tobytes()


def test_a_download_is_the_cheaper_form_and_frozen_tensors_go_once():
    model, replica = model_of(), Replica(LAYOUT)
    assert fetch(replica, model).size < LAYOUT.dense_bytes / 3
    steps = 0
    for version in range(10):
        model.advance(noise(version) / 50, {}, 0.02)
        steps += model.distributor.download(version, [PATCH]).size
    download = fetch(replica, model)
    assert (download.form, download.buffers) == ("catch-up", b"") and download.size < steps
    for version in range(30):
        model.advance(noise(version), {}, 0.5)
    assert fetch(replica, model).form == "snapshot"
    assert model.distributor.frozen_for(replica.frozen_digest) == b""


def test_a_copy_that_has_drifted_is_caught_and_replaced():
    model, replica = model_of(), Replica(LAYOUT)
    fetch(replica, model)
    replica.weights.vector[5] += 1
    model.advance(noise(0), {}, 0.02)
    with pytest.raises(PeerError, match="hash"):
        fetch(replica, model)
    assert fetch(replica, model).form == "snapshot"


def test_what_the_codec_holds_back_is_sent_later():
    model = model_of()
    model.advance(noise(0), {}, 0.2)
    for _ in range(40):
        model.advance(np.zeros(SIZE, "f4"), {}, 0.2)
    assert np.abs(model.public.vector - model.master.vector).max() < 0.01


def test_momentum_moves_weights_but_not_buffers():
    layout = Layout([Slot("w", "float32", (1,), "trained"), Slot("var", "float32", (1,), "buffer")])
    model = GlobalModel(
        layout, Weights(np.float32([0]), {"var": np.float32([1])}), CODECS["auto"], momentum=0.9
    )
    for _ in range(2):
        model.advance(np.float32([1]), {"var": np.float32([0.01])}, 0.5)
    assert model.master.vector[0] == pytest.approx((1 + 0.9 * 1) + (1 + 0.9 * 1.9))
    assert model.public.buffers["var"][0] == model.reported.buffers["var"][0] == np.float32(0.01)


@pytest.mark.parametrize("codec", ["auto", "dense"])
def test_a_step_to_the_average_reaches_clients_and_replays(codec):
    model, again = (model_of(codec, momentum=0.5, average_decay=0.8) for _ in range(2))
    steps = [model.advance(noise(version) / 50, {}, 0.02) for version in range(12)]
    average, replica = model.reported.vector.copy(), Replica(LAYOUT)
    fetch(replica, model)
    for step in [*steps, model.step_to_average(1.0)]:
        again.replay(step)
    fetch(replica, model)
    assert np.abs(replica.weights.vector - average).mean() < 0.01
    assert again.digest == model.digest
    for each in (model, again):
        assert np.array_equal(each.master.vector, average)
        assert np.array_equal(each.reported.vector, average)
        assert not each.optimizer.velocity.any()


def test_a_catch_up_that_comes_twice_is_added_once():
    model, replica = model_of(), Replica(LAYOUT)
    fetch(replica, model)
    model.advance(noise(0) / 50, {}, 0.02)
    download = fetch(replica, model)
    again = Model(
        2, model.version, model.digest, "catch-up", download.vector, download.buffers, b""
    )
    assert np.array_equal(replica.advance(again).vector, model.public.vector)
