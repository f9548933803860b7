"""Why a task has no graphs."""

from fedmq_shared.errors import FedmqError


class ExportError(FedmqError):
    """The task cannot be trained without PyTorch. Clients that have PyTorch are not affected."""
