"""Every message of the protocol.

To add a field, put it last and give it a default: see `wire`. docs/protocol.md describes the
messages for other implementations, and a test keeps the two in step.
"""

from typing import Annotated, Literal, NamedTuple, TypeAlias

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Real = Annotated[float, Meta(ge=-1e30, le=1e30)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Text = Annotated[str, Meta(max_length=500)]
Digest = Annotated[bytes, Meta(max_length=8)]
QValues = Annotated[tuple[Real, ...], Meta(max_length=3)]
"""Of skipping, of training, and of training with FedFA, as far as the policy has them."""
Body: TypeAlias = bytes | memoryview
"""Raw bytes that follow the header, which holds only their length."""

CodecName = Literal["auto", "int8", "dense"]
Augment = Literal["none", "fedfa", "fedfa+", "fedfa-k1", "align"]
ImageAugment = Literal["none", "shift", "flip-shift"]
OptimizerName = Literal["sgd", "adam", "muon"]
SkipReason = Literal["policy", "battery", "temperature", "bytes", "privacy", "memory"]
Verdict = Literal["accepted", "screened", "refused", "expired"]
Phase = Literal["gathering", "open", "resting", "finished"]
FindingKind = Literal["new", "unusual", "passed", "shared", "lasted"]

PATCH = "patch"
"""The capability to read compressed models. Every client can read dense ones."""
DP_SGD = "dp-sgd"
"""The capability to train under a privacy budget."""
SITE = "site"
"""Listed by a client that is itself the aggregator of a site."""
DEFAULT_POLICY = "dqn"
RECEIPT_HASH_BYTES = 16
CONTROL_BYTES = 850
"""The most that a client's greeting, choice and receipt take in a round."""


class RewardTerms(NamedTuple):
    """The prices of a round. `payoff` has the formulas that use them."""

    alpha: Amount
    beta: Amount
    gamma: Amount
    seldom_bonus: Amount
    seldom_rate: Amount
    byte_price: Amount = 0.0  # charged while the load is over its threshold
    round_seconds: Amount | None = 1.0  # the unit of costs; None for the paper's raw units
    short_work: Annotated[float, Meta(gt=0, le=1)] = 1.0  # a short join's share of the steps

    @property
    def base_bonus(self) -> float:
        """What a join earns whatever it gains. A user's policy may ask."""
        return 0.0


class TrainConfig(NamedTuple):
    """How to train, for the whole run."""

    epochs: Amount
    max_steps: Count | None
    batch_size: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    momentum: Amount
    weight_decay: Amount
    proximal: Amount
    logit_offset: bool
    augment: Augment
    codec: CodecName
    augment_layers: tuple[Text, ...]
    image_augment: ImageAugment
    low_rank: bool = False  # whether a patch may have factors
    local_layers: tuple[Text, ...] = ()  # of which each device keeps its own version
    fine_tune: Amount = 0.0  # epochs on the final model, which make it the device's own
    optimizer: OptimizerName = "sgd"


class PrivacyBudget(NamedTuple):
    """The (ε, δ) of differential privacy, for each example on a device."""

    epsilon: Annotated[float, Meta(gt=0, le=1e30)]
    delta: Annotated[float, Meta(gt=0, lt=1)]


class Telemetry(NamedTuple):
    """What one round cost a device, by its own measurement."""

    bytes_down: Count
    bytes_up: Count
    transfer_seconds: Amount
    train_seconds: Amount
    cpu_share: Amount
    memory_mib: Count
    battery: Amount | None
    temperature: Real | None
    energy_sent: Annotated[float, Meta(ge=0, le=1)] | None = None  # as a share, after compression
    epsilon: Amount | None = None  # the privacy spent so far, this update included
    work: Annotated[float, Meta(ge=1e-9, le=1)] = 1.0  # the share of a full round's steps
    loss: Real | None = None  # of the model that it was sent; only in a run that selects


# From the aggregator.


class Announcement(NamedTuple):
    """The state of the run, retained on the round topic. A new round is a new announcement."""

    run: Digest
    epoch: Count  # changes whenever the aggregator may have missed messages
    phase: Phase
    round: Count
    version: Count
    digest: Digest
    seconds_left: Amount
    accuracy: Real
    terms: RewardTerms
    learning_rate: Amount
    density: Annotated[float, Meta(gt=0, le=1)]
    fedfa_advantage: Real | None = None  # in ΔQ; None unless devices choose whether to use FedFA
    evaluate: bool = False  # devices that skip are also to score this version
    time_limit: Amount | None = None  # devices fit their work to it; None for full work
    metered: bool = False  # under a hard budget, uploads wait until they are asked for
    site_pay: tuple[tuple[Text, Real], ...] = ()  # once finished, what each site was paid in all
    selects: bool = False  # only invited clients may join
    invited: Body = b""  # as `invitations` lists them
    epochs: Amount | None = None  # of this round, if they are not the run's

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        """How to train in this round."""
        return config._replace(epochs=self.epochs or config.epochs)


class Welcome(NamedTuple):
    """The answer to a `Hello`: how to train, and what the aggregator holds from this client."""

    run: Digest
    epoch: Count
    seed: Count
    origin: Digest  # of version 0, which a client tries to rebuild from the seed
    config: TrainConfig
    holding: Count  # the round of the update that the aggregator holds from this client, or 0
    instance: Count = 0  # of the Hello that it answers, so that it cannot be replayed
    policy: Text = DEFAULT_POLICY  # for a client that names none of its own
    rounds: Count = 0  # in all, over which a device spreads its privacy budget; 0 for no end
    holdout: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # for a client that names none of its own
    privacy: PrivacyBudget | None = None
    frozen: Digest = b""  # the hash of the frozen tensors


class Mismatch(NamedTuple):
    """The answer to a `Hello` with another model: the layout of the federation's."""

    layout: Body


class Model(NamedTuple):
    """The global model, for a client that joined a round."""

    round: Count
    version: Count
    digest: Digest
    form: Literal["catch-up", "snapshot", "dense"]
    vector: Body
    buffers: Body
    features: Body
    frozen: Body = b""  # only for a client that does not hold them
    correction: Body = b""  # to add to each gradient; it asks for the update's `mean_gradient`


class Declined(NamedTuple):
    """There is no place in that round, or nothing is left to report for it."""

    round: Count
    reason: Text = ""  # with round 0, in place of a Welcome: why the run does not take the client


class Receipt(NamedTuple):
    """What became of an update. It is sent once its ledger entry is on disk."""

    round: Count
    closed: Count  # the round that settled it
    verdict: Verdict
    gain: Real
    pay: Real
    communication: Amount
    compute: Amount
    reason: Text
    hash: Annotated[bytes, Meta(max_length=32)] = b""  # how the entry's hash in the ledger begins
    augmented: bool = False


class Drifted(NamedTuple):
    """The answer to a `Finding` of unusual data that most devices share."""

    run: Digest
    seen: Count  # as in that finding


class Agreed(NamedTuple):
    """The schema that every client must read its data by."""

    schema: Body


class Final(NamedTuple):
    """The trained model, for a client that asked for it with `Collect`."""

    weights: Body
    origin: Body = b""  # version 0, from which a device trains alone for comparison
    frozen: Body = b""  # of both, for a client that does not hold them


class Recipe(NamedTuple):
    """The answer to `AskRecipe`: the run's settings for reading data, and its model."""

    run: Digest  # empty while the aggregator collects schemas, and so is `schema`
    settings: Body
    schema: Body


class Graphs(NamedTuple):
    """The answer to `AskGraphs`: the model as ONNX graphs, or else why there are none."""

    run: Digest
    reason: Text
    bundle: Body


class RollCall(NamedTuple):
    """Asks every client for its `Status`. `fedmq devices` sends it on the round topic."""

    call: Count


class Signed(NamedTuple):
    """Any of the above but a `RollCall`, as it travels: encoded, and with a signature."""

    content: Body
    signature: Annotated[bytes, Meta(max_length=64)]
    key: Annotated[bytes, Meta(max_length=32)] = b""  # left out of what every round repeats


# From a client.


class Hello(NamedTuple):
    """A client's greeting, sent whenever either side may have missed a message."""

    instance: Count  # tells one process of a device from the next
    layout: Digest
    examples: Count
    run: Digest
    working_on: Count  # the round it joined and has no receipt for, or 0
    capabilities: tuple[Text, ...] = ()  # it is sent nothing that it did not list
    epsilon: Amount | None = None  # the privacy that it has spent


class Bye(NamedTuple):
    """A client is leaving. This is also its MQTT last will."""

    instance: Count


class Join(NamedTuple):
    """A client will train in this round, and asks for the model."""

    round: Count
    have: Count | None  # the model version that the client holds
    values: QValues = ()
    augmented: bool = False  # it will train with FedFA
    seconds: Amount = 0.0  # as in `Skip`
    frozen: Digest = b""  # the hash of the frozen tensors that it holds
    is_short: bool = False  # it will do only the terms' `short_work`


class Skip(NamedTuple):
    """A client sits this round out."""

    round: Count
    reason: SkipReason
    values: QValues = ()
    evaluates: bool = False  # it asks for the model all the same, to score it
    have: Count | None = None
    seconds: Amount = 0.0  # of transfer and CPU since its last choice, apart from any update's
    frozen: Digest = b""


class Update(NamedTuple):
    """What a client's training changed, and what that cost."""

    run: Digest
    round: Count
    version: Count
    examples: Count
    telemetry: Telemetry
    form: Literal["patch", "dense"]
    delta: Body
    buffers: Body
    features: Body
    augmented: bool = False
    devices: Count = 1  # from a site, how many trained for it
    mean_gradient: Body = b""  # over its steps, without the model's `correction`


class Failure(NamedTuple):
    """Training raised an error, so no update will come."""

    round: Count
    cause: Text  # the error's type; its text may quote the data


class AskRecipe(NamedTuple):
    """A client that reads its own files asks how the run reads them."""


class Described(NamedTuple):
    """The schema of a client's own data."""

    schema: Body


class Collect(NamedTuple):
    """A client asks for the final model."""

    run: Digest  # whose final model it wants
    frozen: Digest = b""


class EvalResult(NamedTuple):
    """A model's score on the data that a client held out."""

    accuracy: Real | None
    examples: Count
    round: Count = 0  # whose model was scored; 0 for the final one
    loss: Real | None = None
    label_moments: tuple[Real, Amount] | None = None  # mean and variance, to pool R² with
    personal: Real | None = None  # the score of the device's personal model
    alone: Real | None = None  # and of one that it trained alone
    anomaly_scores: tuple[Count, ...] = ()  # a histogram, of its training data
    last_value: Real | None = None  # in a forecast, the R² of repeating the last value


class Finding(NamedTuple):
    """In a run with no end, what a device has found in its new data."""

    run: Digest
    kind: FindingKind
    seen: Count  # the examples that it has reviewed in this run
    examples: Count  # that this is about


class Fetch(NamedTuple):
    """An idle client asks for the model, which comes as that of round 0."""

    have: Count | None
    frozen: Digest = b""


class InUse(NamedTuple):
    """The model that a client predicts with, and its counts since its process started."""

    round: Count  # that made the model
    predictions: Count
    alarms: Count
    threshold: Real | None = None


class AskGraphs(NamedTuple):
    """A client without the model's code asks for its graphs."""

    run: Digest


class Status(NamedTuple):
    """A client's answer to a `RollCall`."""

    call: Count
    version: Text
    engine: Text  # what it trains with
    examples: Count
    state: Text


# Either way: the frames that carry a large message.


class Chunk(NamedTuple):
    """A piece of a large message."""

    transfer_id: Digest
    size: Count
    offset: Count
    burst: Count  # not 0 on the last chunk of a burst, which asks for a Nack or an Ack
    data: Body


class Nack(NamedTuple):
    """The byte ranges of a large message that are still missing."""

    transfer_id: Digest
    burst: Count
    ranges: list[tuple[Count, Count]]


class Ack(NamedTuple):
    """A large message has arrived whole. With no id, a choice has: its sender times the link."""

    transfer_id: Digest


LargeMessage: TypeAlias = Model | Update | Mismatch | Agreed | Described | Final | Recipe | Graphs
Frame: TypeAlias = Chunk | Nack | Ack
_FromAggregator: TypeAlias = (
    Announcement | Welcome | Declined | Receipt | Drifted | RollCall | Signed
)
_FromClient: TypeAlias = (
    Hello | Bye | Join | Skip | Failure | Collect | EvalResult | AskGraphs | AskRecipe | Status
)
Message: TypeAlias = _FromAggregator | _FromClient | Fetch | InUse | Finding | LargeMessage | Frame

KINDS: dict[int, type[Message]] = {
    1: Announcement,
    2: Welcome,
    3: Mismatch,
    4: Model,
    5: Declined,
    6: Receipt,
    7: Agreed,
    8: Final,
    9: Recipe,
    10: Graphs,
    11: RollCall,
    12: Signed,
    13: Drifted,
    20: Hello,
    21: Bye,
    22: Join,
    23: Skip,
    24: Update,
    25: Failure,
    26: Described,
    27: Collect,
    28: EvalResult,
    29: AskGraphs,
    30: Status,
    31: AskRecipe,
    32: Fetch,
    33: InUse,
    34: Finding,
    40: Chunk,
    41: Nack,
    42: Ack,
}
