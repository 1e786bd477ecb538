"""Put first on the path of the Python that `egraph-xla run` starts, so that it finds our `sitecustomize`."""
