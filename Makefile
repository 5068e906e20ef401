PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: setup demo test test-nvme test-gpu bench lint

setup: .venv/.ready

# The versions of torch that the tests run on. To use others, install vidllm into an environment of your own.
.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	.venv/bin/python scripts/demo.py

# Two files at a time: one fills the cores while the other's ranks start or wait.
test: setup
	.venv/bin/pytest --numprocesses 2 --dist loadfile

test-nvme: setup
	.venv/bin/pytest -m nvme

test-gpu: setup
	VIDLLM_TEST_GPU=1 .venv/bin/pytest tests/test_gpu.py

bench: setup
	.venv/bin/python scripts/benchmarks/bench.py

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
