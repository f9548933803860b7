import pytest

from fedmq_shared.errors import PeerError
from fedmq_shared.protocol import signatures, wire
from fedmq_shared.protocol.messages import (
    Announcement,
    Declined,
    Graphs,
    Model,
    Receipt,
    RewardTerms,
)
from fedmq_shared.protocol.signatures import Signer, Verifier

OWN, OTHER = Signer(bytes(32), "lab"), Signer(bytes([1] * 32), "lab")
ROUND = Announcement(b"run", 1, "open", 1, 0, b"", 0.0, 0.0, RewardTerms(*[0.0] * 6), 0.0, 1.0)
MESSAGES = [
    ROUND,
    ROUND._replace(phase="finished"),
    Model(1, 0, b"", "dense", b"weights", b"", b""),
    Graphs(b"run", "", b"graph"),
    Receipt(1, 1, "accepted", 0.5, 0.0, 0.0, 0.0, ""),
]


def sent(signer, message):
    return wire.decode(wire.encode(signer.sign(message)))


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_device_opens_only_what_its_key_signed_for_its_federation(message):
    device, signed = Verifier(OWN.public_key, "lab"), sent(OWN, message)
    assert device.open(signed) == message
    forgeries = [
        sent(OTHER, message),
        sent(OTHER, message)._replace(key=OWN.public_key),
        sent(Signer(bytes(32), "annex"), message),
        signed._replace(content=bytes(signed.content) + b"more"),
        signed._replace(signature=b"", key=b"short"),
    ]
    assert [device.open(each) for each in forgeries] == [None] * 5
    with pytest.raises(PeerError, match="must be signed"):
        device.open(message)


def test_the_first_answer_sets_the_key_but_a_retained_announcement_does_not():
    met, refused = [], []
    device = Verifier(None, "lab", met.append, refused.append)
    assert device.open(sent(OTHER, ROUND._replace(phase="finished"))) is None
    assert device.open(sent(OWN, Declined(0, "full"))) == Declined(0, "full")
    assert device.open(sent(OTHER, Declined(0, "full"))) is None
    assert (met, refused) == ([OWN.public_key], [OTHER.public_key])


def test_the_stated_size_is_the_real_one():
    assert [signatures.signed_size(each) for each in MESSAGES] == [
        len(wire.encode(OWN.sign(each))) for each in MESSAGES
    ]
