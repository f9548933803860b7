import math

import pytest

from fedmq_aggregator.server.schema import SchemaCollector, SchemaResponder, compatible
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.events import Received
from fedmq_shared.protocol.messages import Described
from fedmq_shared.schema import Schema

IMAGES = Schema(kind="images", shape=(3, 8, 8))


def table(columns, *window):
    ones = (1.0,) * len(columns)
    shape = (len(columns), *window)
    return Schema(kind="table", shape=shape, columns=tuple(columns), mean=ones, spread=ones)


def described(client, schema):
    return Received(client, Described(schema.pack()), 0)


@pytest.mark.parametrize("odd", [table("z"), table("xy", 16), IMAGES])
def test_the_odd_device_is_left_out_even_if_it_comes_first(odd):
    assert list(compatible({"a": odd, "b": table("xy"), "c": table("Yw")}, None)) == ["b", "c"]


def test_the_aggregators_own_data_outweighs_a_majority():
    devices = {"a": table("z"), "b": table("z"), "c": table("xy")}
    assert list(compatible(devices, table("x"))) == ["c"]


@pytest.mark.parametrize("own", [None, table("w")])
def test_when_no_two_sides_fit_each_is_named_with_its_columns(own):
    with pytest.raises(InputError, match=r"a has the columns \['x'\]; b has the columns \['y'\]"):
        compatible({"a": table("x"), "b": table("y")}, own)


def test_a_misfit_is_named_once_and_does_not_end_the_wait_for_others(caplog):
    collector = SchemaCollector(table("xy"), None, 5.0)
    for now in (0, 10):
        collector.handle(described("odd", table("z")), now)
    assert collector.wake_at == math.inf
    assert [message[:20] for message in caplog.messages] == ["odd cannot take part"]
    collector.handle(described("good", table("x")), 20)
    assert collector.wake_at == 25


def test_a_misfit_that_comes_late_is_named(caplog):
    responder = SchemaResponder(table("xy"), b"new")
    responder.answer("restarted", Described(table("yx").pack()))
    responder.answer("late-misfit", Described(table("z").pack()))
    assert [line.split()[0] for line in caplog.messages] == ["late-misfit"]
