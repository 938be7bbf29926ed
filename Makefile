PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
LOWEST ?= .venv-lowest

.PHONY: setup demo test test-all test-lowest lint reference bench start-up gpu-check growth calibrate faults

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev,privacy]"
	touch $@

demo: $(READY)
	$(BIN)/fedcmi run quickstart

test: $(READY)
	.ci/offline $(PYTEST) -m "not slow"

test-all: $(READY)
	.ci/offline $(PYTEST)

# Each dependency at the lowest version that pyproject.toml allows. uv comes with Flower.
test-lowest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --python $(LOWEST) --compile-bytecode --resolution lowest-direct \
		--editable ".[privacy,pretrained,text]"
	$(BIN)/uv pip install --python $(LOWEST) hypothesis pip pytest "setuptools>=77"
	.ci/offline $(LOWEST)/bin/pytest -m "not slow" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/python docs/make_reference.py > docs/reference.md

# pfl pins libraries that Flower cannot live with, so it gets its own environment over the same torch.
.venv-pfl/.ready: | $(READY)
	$(BIN)/python -m venv .venv-pfl
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(.venv-pfl/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	.venv-pfl/bin/pip install --quiet pfl==0.6.0
	touch $@

bench: $(READY) .venv-pfl/.ready
	.ci/offline $(BIN)/python -m benchmarks.speed $(ARGS)
	.ci/offline $(BIN)/python -m benchmarks.apps

start-up: $(READY)
	.ci/offline $(BIN)/python -m benchmarks.speed tiny --repeats 11 $(ARGS)

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

growth: $(READY)
	.ci/offline $(BIN)/python -m benchmarks.growth

calibrate: $(READY)
	$(BIN)/python -m benchmarks.calibrate $(ARGS)

faults: $(READY)
	PYTHONPATH=tests .ci/offline $(BIN)/python -m faults $(ARGS)
