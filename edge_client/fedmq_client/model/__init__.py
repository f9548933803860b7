"""The run's global model on a client: its copy of the weights, and the changes that it sends."""
