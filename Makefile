PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-all benchmark gpu

quickstart: .venv/installed
	$(BIN)/tune run torchtune_judges/recipes/online_dpo_distributed \
		--config configs/smollm2_135m_length.yaml overwrite=true

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Adds the tests marked `slow`: whole runs, several processes, outside programs and downloads.
test-all: test .venv/installed-ttsem
	$(BIN)/pytest --numprocesses 2 --dist worksteal --tier=slow

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks.step $(ARGS)

# For a GPU host, whose Python already has torch for CUDA, this project's dependencies, pytest-xdist and TRL.
# Every part runs, so that one failure hides no other.
gpu:
	@status=0; \
	$(PYTHON) -m torchtune._cli.tune run --nproc_per_node gpu torchtune_judges/recipes/selfcheck --config none || status=1; \
	$(PYTHON) -m pytest -q -m cuda --numprocesses 8 $$(grep -rl --include="test_*.py" cuda tests) || status=1; \
	for work in 0.5b 1.5b; do \
		$(PYTHON) -m benchmarks.step --device cuda --work $$work --trainers ours trl --steps 2 --set kernels=triton || status=1; \
	done; \
	$(PYTHON) -m benchmarks.step --device cuda --work 0.5b-uneven --trainers ours --set kernels=triton || status=1; \
	exit $$status

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

# It runs compiled Triton kernels on a CPU. It asks for Python 3.12, so `dev` cannot name it, but works on 3.11.
.venv/installed-ttsem: .venv/installed
	$(INSTALL) --no-deps --ignore-requires-python ttsem==0.1.0
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
