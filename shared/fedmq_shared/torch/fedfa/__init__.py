"""The parts of FedFA that a trainer runs and the graph exporter traces."""
