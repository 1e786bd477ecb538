"""The e-graph, and rules run on it until nothing changes or a limit is reached."""
