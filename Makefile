PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: quickstart test benchmark

quickstart: .venv/installed
	$(BIN)/tune run torchtune_judges/recipes/online_dpo_distributed \
		--config configs/smollm2_135m_length.yaml overwrite=true

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks.step $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
