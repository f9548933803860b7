"""Plans a site's rounds, which follow those of the run above."""

from dataclasses import replace

from fedmq_aggregator.state import ServerState
from fedmq_aggregator.tuning.plan import RoundPlan
from fedmq_aggregator.tuning.tuner import Tuner
from fedmq_shared.protocol.messages import Announcement

_AMOUNTS = ("alpha", "beta", "gamma", "byte_price")


class SiteTuner(Tuner):
    """Takes the learning rate from above, and shares one client's terms among the devices."""

    above: Announcement | None = None  # the latest round that the site joined

    def plan(self, state: ServerState, *, devices_score: bool) -> RoundPlan:
        plan = super().plan(state, devices_score=devices_score)
        terms, devices = plan.terms, len(state.clients) or 1
        shares = {key: getattr(terms, key) / devices for key in _AMOUNTS}
        plan = replace(plan, terms=terms._replace(**shares))
        if self.above is None:
            return plan
        if plan.fedfa_advantage is not None and self.pipeline.evaluator is None:
            plan = replace(plan, fedfa_advantage=self.above.fedfa_advantage)
        epochs = self.above.epochs or self.settings.local_epochs
        return replace(plan, epochs=epochs, learning_rate=self.above.learning_rate)

    def is_last(self, round_: int) -> bool:
        """A site has no last round of its own: it ends with the run above it."""
        return False
