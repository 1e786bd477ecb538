"""Decides which changes to make, by timing them."""
