PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs proofs figures gpu gpu-compile

demo: $(VENV)/.package
	$(BIN)/python -m experiments.demo

# The tests start many processes. Where Python may not write bytecode, each would compile the package again.
test: $(VENV)/.installed
	$(BIN)/python -m compileall -q egraph_xla lowering
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the generated part of the rule guide.
docs: $(VENV)/.installed
	{ sed '/^## Reference$$/q' rules/README.md && echo && $(BIN)/egraph-xla rules reference; } > rules/README.new
	mv rules/README.new rules/README.md

# Proves the built-in rules, and rewrites the results that `rules list` shows.
proofs: $(VENV)/.installed
	$(BIN)/egraph-xla rules prove -o rules/proofs.json

# Measures every figure of the docs, and rewrites their tables. It resumes from `results`; delete that for fresh ones.
figures: .venv-oldest/.peer .venv-jobs/.jobs results/programs/.traced
	.venv-jobs/bin/python -m experiments.figures results/programs --oldest .venv-oldest/bin/python --newest .venv-jobs/bin/python

# The peer is only published for Python 3.11, whose newest jax is the oldest that is supported.
.venv-oldest/.peer: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e '.[experiments,peer]' 'ml_dtypes<0.6'
	touch $@

.venv-jobs/.jobs: pyproject.toml experiments/jobs/requirements.txt
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e '.[experiments]' -r experiments/jobs/requirements.txt
	touch $@

gpu: $(VENV)/.cuda results/gpu-programs/.traced
	$(BIN)/python -m experiments.gpu results/gpu-programs --output results

# It needs no card, but 4.6 GB of packages.
gpu-compile: $(VENV)/.cuda results/gpu-programs/.traced
	JAX_PLATFORMS=cpu $(BIN)/python -m experiments.gpu_compile results/gpu-programs --output results

# The libraries pin their own jax, so they get an environment of their own.
.venv-programs/.installed: experiments/programs/requirements.txt
	$(OLDEST_PYTHON) -m venv .venv-programs
	.venv-programs/bin/python -m pip install -q -r experiments/programs/requirements.txt
	touch $@

results/programs/.traced: .venv-programs/.installed $(wildcard experiments/programs/*.py)
	.venv-programs/bin/python -m experiments.programs.trace $(@D) --only unseen everyday models stepping
	touch $@

results/gpu-programs/.traced: .venv-programs/.installed $(wildcard experiments/programs/*.py)
	JAX_PLATFORMS=cpu .venv-programs/bin/python -m experiments.programs.trace $(@D) --target gpu --only everyday models
	touch $@

$(VENV)/.cuda: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[cuda]'
	touch $@

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.installed: $(VENV)/.package
	$(BIN)/python -m pip install -q -e '.[test,lint,experiments]'
	touch $@
