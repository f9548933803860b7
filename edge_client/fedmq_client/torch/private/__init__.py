"""DP-SGD, with Opacus. Importing this needs the privacy extra."""

from fedmq_client.torch.private.accountant import RenyiAccountant
from fedmq_client.torch.private.checks import check_private
from fedmq_client.torch.private.noise import PrivateGradients

__all__ = ["PrivateGradients", "RenyiAccountant", "check_private"]
