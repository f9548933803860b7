"""DP-SGD's gradients for each example, with Opacus. Importing this needs the privacy extra."""

from fedmq_client.torch.private.checks import check_private
from fedmq_client.torch.private.gradients import ExampleGradients

__all__ = ["ExampleGradients", "check_private"]
