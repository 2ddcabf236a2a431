# Needs Python 3.11 or later, and make. Every target installs what it needs, once.

PYTHON ?= python3
BIN := .venv/bin
# Each worker holds several frameworks and models, so more of them cost memory and gain little.
JOBS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile --parity
# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv/.installed
CHECKPOINTS := .cache/wav2vec2/finetuned.pt
ENVIRONMENTS := $(foreach name,fairseq tools py38 oldest,.envs/$(name)/.installed)

packages.fairseq := python=3.10 fairseq pytorch-cpu
packages.tools := actionlint
# The oldest interpreter that a worker runs in, and the lower bounds in pyproject.toml.
packages.py38 := python=3.8 numpy=1.17
packages.oldest := python=3.10 pytest=8.0.0 numpy=1.23.0

.PHONY: help demo test quick lint examples score bench gpu install browser

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

demo: $(VENV) $(CHECKPOINTS) ## Show a correct port passing, and one with a planted fault failing
	$(BIN)/python examples/demo.py

test: browser install lint ## Lint, then run every test and every example but Ludwig
	$(PYTEST) tests examples --ignore examples/ludwig

quick: install ## Run the tests that need no pretrained weights, TensorFlow or JAX
	$(PYTEST) tests -m "not slow"

lint: $(VENV) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: install .envs/ludwig/.installed ## Run every example
	$(PYTEST) examples --ignore examples/ludwig
	OMP_NUM_THREADS=1 .envs/ludwig/bin/python -m pytest --parity examples/ludwig

score: install ## Score the fault benchmark against its golden file, then the zoo
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.faults
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.zoo --jobs $(JOBS)

bench: install ## Measure speed and memory; wants a quiet machine
	set -e; for script in $(wildcard benchmarks/[a-z]*.py); do \
		$(BIN)/python -m benchmarks.$$(basename $$script .py); \
	done

install: $(VENV) $(ENVIRONMENTS) $(CHECKPOINTS) ## Only install

browser:
	@command -v chromium >/dev/null || { \
		echo "The tests of the HTML reports need 'chromium' on PATH. Install it with"; \
		echo "'sudo apt-get install chromium' or your system's equivalent, or run 'make quick'."; \
		exit 1; }

$(VENV): requirements-torch.txt requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "The tests need Python 3.11 or later: run 'make PYTHON=python3.11 ...'."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-torch.txt
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	@# pip would compile on one core. Some packages ship files for other versions of Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

.envs/%/.installed: | $(VENV)
	$(BIN)/parity env $(@D) $(packages.$*)
	touch $@

.envs/ludwig/.installed: | $(VENV)
	$(BIN)/python examples/ludwig/setup_env.py
	touch $@

$(CHECKPOINTS): | $(VENV) .envs/fairseq/.installed
	$(BIN)/python -m fixtures.wav2vec2
