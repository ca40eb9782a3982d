PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
LOWEST := $(shell grep -oE '(transformers|openai|pydantic|omegaconf)>=[0-9.]+' pyproject.toml | sort -u | tr '>' =)
AT_LOWEST := tests/environments/test_calls.py tests/hosted/test_failures.py tests/models/test_hf.py \
	tests/data/test_sources.py tests/test_config.py -k 'not loses_its_account'

.PHONY: quickstart test test-all test-lowest benchmark gpu

quickstart: .venv/installed
	$(BIN)/tune run torchtune_judges/recipes/online_dpo_distributed \
		--config configs/smollm2_135m_length.yaml overwrite=true

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Adds the tests marked `slow`: whole runs, several processes, outside programs and downloads.
test-all: test .venv/installed-alone test-lowest
	$(BIN)/pytest --numprocesses 2 --dist worksteal --tier=slow

# The tests that lean most on other libraries, with the lowest versions that pyproject.toml allows.
test-lowest: .venv/installed-dev .venv/installed-lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin --numprocesses 2 --dist worksteal --tier=all $(AT_LOWEST)

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks.step $(ARGS)

# For a GPU host, whose Python already has torch for CUDA, this project's dependencies, pytest-xdist and TRL.
# Every part runs, so that one failure hides no other.
gpu:
	@status=0; \
	$(PYTHON) -m torchtune._cli.tune run --nproc_per_node gpu torchtune_judges/recipes/selfcheck --config none || status=1; \
	$(PYTHON) -m pytest -q -m cuda --numprocesses 8 $$(grep -rl --include="test_*.py" cuda tests) || status=1; \
	for work in 0.5b 1.5b; do \
		$(PYTHON) -m benchmarks.step --device cuda --work $$work --trainers ours trl --set kernels=triton || status=1; \
	done; \
	$(PYTHON) -m benchmarks.step --device cuda --work 0.5b-uneven --trainers ours --set kernels=triton || status=1; \
	exit $$status

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

# `dev` cannot name these. ttsem, which runs compiled Triton kernels on a CPU, asks for Python 3.12 but works on
# 3.11. mistral_common would hold numpy back.
.venv/installed-alone: .venv/installed
	$(INSTALL) --no-deps --ignore-requires-python ttsem==0.1.0 mistral_common pycountry pydantic-extra-types
	touch $@

.venv/installed-lowest: .venv/installed
	rm -rf .venv/lowest
	$(INSTALL) --target .venv/lowest $(LOWEST)
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
