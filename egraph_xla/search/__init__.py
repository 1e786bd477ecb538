"""From a graph to a cheaper graph. It runs in a worker process, which never imports JAX."""
