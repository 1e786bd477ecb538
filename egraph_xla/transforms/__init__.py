"""Changes to a whole loop or region, after the rules."""
