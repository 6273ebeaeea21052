PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench protos

demo: $(VENV)/.installed
	$(BIN)/stc demo

# `make test ARGS='-m "not model"'` leaves out the tests that download models.
test: $(VENV)/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.loading

# Run this after editing a .proto file.
protos: $(VENV)/.installed-dev
	for proto in $$(git ls-files '*.proto'); do \
		$(BIN)/python -m grpc_tools.protoc -I $$(dirname $$proto) \
			--descriptor_set_out=$${proto%.proto}.binpb $$(basename $$proto) || exit; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
