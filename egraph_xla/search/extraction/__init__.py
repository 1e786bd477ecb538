"""The cheapest program in a saturated e-graph."""
