"""Changes to the shape of whole loops and regions, which no local rewrite can make."""
