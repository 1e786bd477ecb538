"""Each transform, made whether or not it pays, against plain XLA."""
