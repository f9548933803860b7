"""What an aggregator is given, apart from its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedmq.models.registry import named_task
from fedmq_aggregator.site.accounts import Accounts
from fedmq_shared.config.loading import revised
from fedmq_shared.config.presets import HAND_TUNED
from fedmq_shared.config.recipe import Recipe
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.records import made_up_examples
from fedmq_shared.data.split import Split
from fedmq_shared.dataset import Dataset
from fedmq_shared.protocol.events import Meter
from fedmq_shared.schema import Schema
from fedmq_shared.torch.task import Task
from fedmq_shared.user_code.importing import Objects


@dataclass(frozen=True)
class ServerSpec:
    """What an aggregator is given."""

    task: Task
    validation: Dataset | None
    test: Dataset | None = None
    identity: Mapping[str, object] = field(default_factory=dict)
    """What must stay the same when the run is resumed, besides the model and validation data."""
    kinds: Mapping[str, str] = field(default_factory=dict)
    """For summary.json and the pages only."""
    schema: Schema | None = None
    display_names: Mapping[str, str] = field(default_factory=dict)
    """What pages and progress lines call a client, where that is not its name."""
    objects: Objects = field(default_factory=dict)
    """The plug-ins that were given as Python objects."""
    site: Accounts | None = None
    split_above: Recipe | None = None
    """How the run above a site splits its data, which the site tells its devices."""
    negotiation: Meter = field(default_factory=Meter)
    """The bytes that agreeing on the schema took."""
    shows_bar: bool = False
    logs_rounds: bool = True

    @property
    def sample(self) -> Dataset | None:
        """Some examples that show the shapes of the inputs and the kind of the labels."""
        real = self.validation or self.test
        return made_up_examples(self.schema) if self.schema and not real else real

    def suited(self, settings: Settings) -> Settings:
        """The settings, without the defaults that would not suit this task or its tuning."""
        is_tuned = settings.optimizer in ("sgd", "adam") or self.task.has_own_training
        if is_tuned or settings.local_steps:
            settings = revised(settings, local_epochs=settings.local_epochs)  # which fixes them
        if self.task.has_own_training and settings.final_rate is None:
            settings = revised(settings, **HAND_TUNED)
        # A task with only a step may have no loss to score held-out data by.
        is_scored = self.task.loss or not self.task.step or settings.holdout is not None
        return settings if is_scored else revised(settings, holdout=0.0)


def named_spec(split: Split, settings: Settings) -> ServerSpec:
    task, identity = named_task(settings, split.schema), {"dataset": split.identity}
    return ServerSpec(task, split.validation(), split.test(), identity, schema=split.schema)
