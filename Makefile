PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are installed without bytecode. Unless it is kept, each process of a test compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup offload-code demo test test-fast test-exhaustive test-nvme test-gpu test-oldest bench lint

setup: .venv/.ready

# The versions of torch that the tests run on. To use others, install vidllm into an environment of your own.
.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python torch==2.14.1 torchvision==0.29.1 --editable '.[dev]'
	touch $@

# A run compiles this when it first needs it. Beforehand, it keeps no test waiting.
offload-code: setup
	DS_ACCELERATOR=cpu .venv/bin/python -c 'from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()'

demo: setup
	.venv/bin/python scripts/demo.py

PYTEST = .venv/bin/pytest --numprocesses 2 --dist worksteal

test: setup
	$(PYTEST) --durations 20 -m 'not (nvme or exhaustive or benchmarks)'

# The unit tests, and a few runs on real ranks that compile nothing.
test-fast: setup
	$(PYTEST) -m 'smoke or not (distributed or e2e or gpu or nvme or exhaustive or benchmarks)'

# What `make test` leaves out: the other combinations of settings, the cluster launchers, and the benchmark's scripts.
test-exhaustive: setup
	$(PYTEST) -m '(exhaustive or benchmarks) and not nvme'

test-nvme: setup
	.venv/bin/pytest -m nvme

# The GPU's own tests, and the multi-rank ones over NCCL. Ranks share a GPU if there are too few.
GPU_WORKERS ?= 4
test-gpu: setup
	VIDLLM_TEST_GPU=1 .venv/bin/pytest --numprocesses $(GPU_WORKERS) --dist worksteal -m '(gpu or nccl) and not exhaustive'

# The fast tests on the oldest versions that pyproject.toml allows, in an environment of their own.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[dev]' 'torch==2.11.*' 'transformers==5.17.*' 'peft==0.21.*'
	.venv-oldest/bin/pytest --numprocesses 2 -m 'smoke or not (distributed or e2e or gpu or nvme or exhaustive)'

bench: setup
	.venv/bin/python scripts/benchmarks/bench.py

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
