"""Keeps a device's model current while it joins no round, and tells the run which it uses."""

from fedmq_client.model.replica import Replica
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.sources.device import DeviceSource
from fedmq_shared.protocol.messages import Announcement, Fetch, InUse, Join, Message, Skip

MAX_LAG = 5  # versions, by which a device that predicts and skips may fall behind


class Follower:
    """Any device follows a run that rests. One that predicts also follows while it skips."""

    def __init__(self, source: DeviceSource, controller: ParticipationController) -> None:
        self._controller = controller
        self.source = source
        self._versions: dict[int, int] = {}  # of the last two rounds
        self.start_over()

    def start_over(self) -> None:
        """Note that the aggregator may have missed messages."""
        self._asked: object = None
        self._reported: InUse | None = None

    def messages(
        self,
        idle_in: tuple[Announcement, Replica] | None,
        choice: Join | Skip | None,
        bytes_so_far: int,
    ) -> list[Message]:
        """What to send now. `choice` is the client's latest."""
        fetch = idle_in and self._request(*idle_in, choice)
        if idle_in and fetch:
            size = self.source.download_bytes(idle_in[0])
            if self._controller.limit_reached(bytes_so_far, size):
                fetch = None
        return [message for message in (self._report(), fetch) if message]

    def _report(self) -> InUse | None:
        """What has changed. Under a privacy budget nothing, since it all tells of the data."""
        deployment = self.source.deployment
        if not deployment or self.source.is_private or deployment.report == self._reported:
            return None
        self._reported = deployment.report
        return self._reported

    def _request(
        self, news: Announcement, replica: Replica, choice: Join | Skip | None
    ) -> Fetch | None:
        """For an idle client: the request for the model, once for each announcement."""
        lag = news.version - (replica.version or 0)
        version_before = self._versions.get(news.round - 1)
        self._versions = {news.round - 1: version_before or 0, news.round: news.version}
        occasion = news.round, news.phase, replica.version
        if lag <= 0 or occasion == self._asked:
            return None
        if news.phase == "open":
            deployment = self.source.deployment
            gets_it = (
                choice
                and choice.round == news.round
                and (isinstance(choice, Join) or choice.evaluates)
            )
            if not deployment or gets_it:
                return None
            has_stalled = version_before == news.version
            if lag < MAX_LAG and deployment.report and not has_stalled:
                return None
        elif news.phase != "resting":
            return None
        self._asked = occasion
        return Fetch(replica.version, replica.frozen_digest)
