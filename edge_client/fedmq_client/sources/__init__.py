"""Where a client's updates come from: a device's trainer, or a site's local round."""
