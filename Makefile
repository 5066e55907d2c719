# Needs only make and Python 3.11 or later. To choose the interpreter: make PYTHON=/path/to/python

VENV ?= .venv
PYTHON ?=
ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTHONS := python3 python3.11 python3.12 python3.13 python3.14 python3.15 python
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# Each worker may load a model, so there are two at most, with a thread each.
SIDE_BY_SIDE := TERCEL_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: help install demo test test-slow test-thorough lint coverage bench

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## /{printf "make %-15s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Make the virtual environment; the other targets do so when needed

demo: $(INSTALLED) ## Get the default model, and have it call real tools
	$(BIN)/python examples/demo.py $(ARGS)

test: $(INSTALLED) ## Run the quick tests, which need no server, browser or large model
	$(SIDE_BY_SIDE) -m 'not (slow or servers or thorough)' $(ARGS)

test-slow: $(INSTALLED) ## Run the tests of the engines, real servers, the browser and the default model
	$(SIDE_BY_SIDE) -m '(slow or servers) and not thorough' $(ARGS)

test-thorough: $(INSTALLED) ## Run the rest on real models, as after a change to the router
	$(BIN)/python -m pytest -m thorough $(ARGS)

lint: $(INSTALLED) ## Check style, formatting, types and the layers of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

coverage: $(INSTALLED) ## Run the tests, and list the lines that they miss
	$(BIN)/python -m pytest --cov --cov-report=term-missing:skip-covered $(ARGS)

bench: $(INSTALLED) ## Time tercel against free decoding on the same model
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@

# The target is pip, which comes last, so an environment that was left half made is made again.
$(BIN)/pip:
	@for python in $(if $(PYTHON),'$(PYTHON)',$(PYTHONS)); do \
	    if "$$python" $(IS_RECENT) >/dev/null 2>&1; then \
	        echo "Making $(VENV) with $$python"; \
	        exec "$$python" -m venv $(VENV); \
	    fi; \
	done; \
	echo "tercel needs Python 3.11 or later, and found none as: $(or $(PYTHON),$(PYTHONS))." >&2; \
	echo "Install it, or name it: make PYTHON=/path/to/python" >&2; \
	exit 1
