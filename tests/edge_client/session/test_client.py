"""The client's state machine, fed by hand."""

import numpy as np
import pytest
from support import tiny

from fedmq_client.device import DeviceStatus
from fedmq_client.joining.schema import SchemaOutdated
from fedmq_client.runtime.app import ClientApp
from fedmq_client.session.states import MOVES, State
from fedmq_client.state_store import StateStore
from fedmq_shared.protocol.events import Connected, Delivered, Finished, Received, Send, Work
from fedmq_shared.protocol.messages import (
    Ack,
    Announcement,
    Declined,
    Failure,
    Hello,
    Join,
    Model,
    RewardTerms,
    Update,
    Welcome,
)
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.tensors.packing import pack_tensors


def announcement(run=b"one", epoch=1, round_=1):
    return Announcement(run, epoch, "open", round_, 0, b"", 0, 0, RewardTerms(*[0] * 6), 0.1, 1)


class Bench:
    def __init__(self):
        federation = tiny(1, codec="dense")
        equipment, settings = federation.client_specs()[0].equipment, federation.settings
        self.trainer, self.works = equipment.learner.trainer, []
        self.now = 0.0
        self.welcome = Welcome(b"one", 1, 0, b"", settings.config, 0, 7, "always", 5)
        self.client = ClientApp(
            equipment,
            "pi",
            settings,
            Verifier(None, "default"),
            policy="always",
            store=StateStore(None),
            sensors=DeviceStatus,
            instance=7,
            schema_run=b"one",
        ).client

    def feed(self, event):
        actions = self.client.handle(event, self.now)
        self.works += [action for action in actions if isinstance(action, Work)]
        return [action.message for action in actions if isinstance(action, Send)]

    def hear(self, *messages):
        """The kinds of the answers to the last message."""
        answers = [self.feed(Received("", message, 0)) for message in messages]
        return [type(answer) for answer in answers[-1]]

    def model(self):
        weights = self.trainer.initial_weights(0)
        vector = pack_tensors(self.trainer.layout.split(weights.vector))
        return Model(1, 0, weights.digest(), "dense", vector, b"", b"")

    def start_training(self):
        self.hear(announcement(), self.welcome, self.model())

    def end_work(self, result=None):
        work = self.works.pop(0)
        return self.feed(Finished(result or work.outcome(), 1.0, 1.0, work.job))


@pytest.fixture
def bench():
    return Bench()


def test_every_state_is_reached_and_leads_back_to_idle():
    steps = np.array([[to in MOVES[start].values() for to in State] for start in State])
    assert np.linalg.matrix_power(steps + np.eye(len(State)), len(State)).all()


def test_a_welcome_for_another_process_is_no_welcome(bench):
    assert bench.hear(announcement(), bench.welcome._replace(instance=8)) == []
    assert bench.hear(bench.welcome) == [Join]


def test_a_later_epoch_is_greeted_and_an_older_one_is_ignored(bench):
    assert bench.hear(announcement(epoch=2)) == [Hello]
    assert bench.hear(bench.welcome._replace(epoch=2), announcement(epoch=1)) == []
    assert bench.hear(announcement(epoch=3)) == [Hello]


@pytest.mark.parametrize("run", [b"two", b""])
def test_it_enters_no_run_but_that_of_its_schema(bench, run):
    for news in (announcement(run), bench.welcome._replace(run=run)):
        with pytest.raises(SchemaOutdated):
            bench.hear(news)


def test_a_round_that_is_called_off_sends_nothing_and_the_next_waits_for_its_training(bench):
    bench.start_training()
    assert bench.hear(Declined(1), announcement(round_=2)) == []
    assert bench.end_work() == [Join(2, 0)]


def test_an_update_is_sent_again_only_if_the_aggregator_does_not_hold_it(bench):
    bench.start_training()
    assert [type(message) for message in bench.end_work()] == [Update]
    bench.feed(Delivered("", 100, 1.0))
    assert bench.hear(bench.welcome._replace(holding=1)) == []
    assert bench.hear(bench.welcome) == [Update]


def test_the_text_of_an_error_stays_on_the_device(bench, caplog):
    bench.start_training()
    assert bench.end_work(ValueError("bad cell 'patient 17'")) == [Failure(1, "ValueError")]
    assert "patient 17" in caplog.text


def test_a_late_welcome_of_an_older_epoch_does_not_stall_it(bench):
    bench.hear(bench.welcome._replace(epoch=2), bench.welcome)
    assert bench.hear(announcement(epoch=2)) == [Join]


def reconnects(bench):
    bench.feed(Connected())
    bench.now += 5  # the aggregator is slower to return
    bench.hear(bench.welcome)


def aggregator_restarts(bench):
    bench.hear(announcement(epoch=2), bench.welcome._replace(epoch=2))


def answers_a_repeated_hello(bench):
    bench.hear(bench.welcome)


@pytest.mark.parametrize(
    ("then", "seconds", "round_trip"),
    [(reconnects, 2, 0.02), (aggregator_restarts, 2, 0.02), (answers_a_repeated_hello, 3602, 3602)],
)
def test_an_outage_is_no_part_of_a_fetch_but_a_slow_link_is(bench, then, seconds, round_trip):
    bench.hear(announcement(), bench.welcome)
    bench.now += 3600
    then(bench)
    bench.now += 2
    bench.hear(Ack(b""), bench.model())
    (update,) = bench.end_work()
    assert bench.client.controller.costs.round_trip == round_trip
    assert update.telemetry.transfer_seconds == 2 * seconds  # a first upload counts as the fetch


@pytest.mark.parametrize("then", [reconnects, aggregator_restarts, answers_a_repeated_hello])
def test_an_upload_that_spans_an_outage_leaves_the_links_speed_as_it_was(bench, then):
    bench.hear(announcement(), bench.welcome)
    bench.now += 1
    bench.hear(bench.model())
    bench.end_work()
    before = bench.client.controller.costs.link_speed
    bench.now += 3599
    then(bench)
    bench.feed(Delivered("", 7200, bench.now - 1))
    expected = 2 if then is answers_a_repeated_hello else before
    assert bench.client.controller.costs.link_speed == pytest.approx(expected)
