PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Byte-compiling all of torch takes longer than the rest of the install.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# What is imported must then be cached, or every process of the tests would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench test-diagnostics

demo: $(VENV)/.core
	$(BIN)/pyrobnn demo --out out/demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# ArviZ's version follows Python's, so another PYTHON and VENV test its other line.
WITH_ARVIZ := chains plots test_fitted.py reporting/test_report.py
test-diagnostics: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 $(addprefix tests/diagnostics/,$(WITH_ARVIZ))

BENCHMARKS := laplace_speed samplers variational diffusion learned_priors scale
BENCHMARKS += sghmc_against_nuts mixing tables quality reading fast_paths trained adapters ranks
BENCHMARKS += defaults vi_width

# `make bench BENCHMARKS=samplers` runs one. All of them take over an hour.
bench: $(VENV)/.dev
	$(INSTALL) -e ".[bench]"
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[test]"
	touch $@ $(VENV)/.core

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[test,lint,peers,docs,botorch,peft,lightning]"
	touch $@ $(VENV)/.core $(VENV)/.test
