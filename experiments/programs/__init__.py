"""Whole programs written with public JAX libraries. Each imports its own, so that the others trace without it."""

SET_NAMES = ("unseen", "everyday", "models", "stepping", "guides", "more_guides", "held_out")
