"""An aggregator on a real broker."""

import logging
import secrets
from contextlib import AbstractContextManager

from fedmq.aggregator_side import AggregatorSide, Brief, open_aggregator
from fedmq.cores import use_threads
from fedmq.result import Result
from fedmq_broker.endpoint import Endpoint
from fedmq_broker.live import LiveDriver
from fedmq_shared.settings import Settings

log = logging.getLogger("fedmq")


def open_live(brief: Brief, settings: Settings) -> AbstractContextManager[AggregatorSide]:
    return open_aggregator(brief, settings, secrets.token_bytes(4))


def aggregate(brief: Brief, settings: Settings) -> Result:
    endpoint = Endpoint.parse(settings.broker, settings.credentials)
    if settings.threads:
        use_threads(settings.threads)
    with open_live(brief, settings) as side:
        if not side.run.books.begun:
            log.info("Waiting for %s clients at %s.", settings.clients or "the first", endpoint)
        LiveDriver(side.node, endpoint, keepalive=settings.keepalive).run()
        return side.write_results()
