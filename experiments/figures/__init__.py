"""Every figure in the docs: `make figures` measures what `results/figures.json` lacks, and rewrites their tables."""
