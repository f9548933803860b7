"""Asynchronous federated learning over MQTT."""

from fedmq.api import load, run_aggregator, run_client, simulate
from fedmq.runtime.results.result import Result
from fedmq_shared import __version__ as __version__
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.torch.task import Task

__all__ = [
    "FedmqError",
    "InputError",
    "Result",
    "Task",
    "load",
    "run_aggregator",
    "run_client",
    "simulate",
]
