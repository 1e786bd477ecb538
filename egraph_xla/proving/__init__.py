"""Proofs of rules with z3, which `statuses` alone does without."""
