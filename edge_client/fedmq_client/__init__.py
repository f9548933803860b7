"""The edge client: it chooses, trains and reports. Internal."""
