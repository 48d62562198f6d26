# Every target creates .venv and builds what is missing. docs/install.md describes them.
PYTHON ?= python3
BIN := .venv/bin
STATICCHECK := honnef.co/go/tools/cmd/staticcheck@v0.8.2
WHEEL_TOOLS := ziglang~=0.17.1 auditwheel~=6.8 patchelf
ARCH := $(shell uname -m)

# Go's tests compile CUDA kernels with the NVRTC that came with torch.
NVRTC = $(abspath $(firstword $(shell ls .venv/lib/python*/site-packages/nvidia/*/lib/libnvrtc.so.1? 2>/dev/null)))

.PHONY: build demo test test-go test-python test-vllm lint lint-go lint-python wheel generate clean tools

build: .venv/.installed
	@flock .venv $(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	@$(BIN)/python -m aiter_go bench demo

test: test-go test-python

# Go would reuse results across changes of NVRTC, hence -count=1.
test-go: .venv/.installed
	AITER_GO_NVRTC="$${AITER_GO_NVRTC:-$(NVRTC)}" go test -count=1 ./...

test-python: build
	$(BIN)/python -m pytest

# vLLM brings a torch of its own, so it has an environment of its own. uv installs its 9 GB in a fraction of pip's time.
test-vllm: .venv/.installed
	flock .venv $(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/vllm
	$(BIN)/uv pip install --quiet --python .venv/vllm --reinstall-package aiter_go ".[vllm]" pytest
	$(BIN)/uv pip install --quiet --python .venv/vllm --editable tests/serving/platform
	env -u PYTHONDONTWRITEBYTECODE .venv/vllm/bin/python -m pytest tests/serving

lint: lint-go lint-python

lint-go: tools
	@files=$$(gofmt -l gpu kernels pyext quant) && test -z "$$files" || { echo "gofmt would change: $$files"; exit 1; }
	go vet ./...
	go run $(STATICCHECK) ./...

lint-python: .venv/.installed
	$(BIN)/clang-format --dry-run --Werror $$(find kernels/cuda/src -type f)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The wheel is built from the sdist, which proves that the sdist is complete. Zig's C compiler links against glibc 2.28,
# which torch needs too, whatever this machine has. auditwheel checks that, and gives the tag.
wheel: export PATH := $(abspath $(BIN)):$(PATH)
wheel: .venv/.installed
	flock .venv $(BIN)/pip install --quiet --disable-pip-version-check $(WHEEL_TOOLS)
	rm -rf dist
	CC="python-zig cc -target $(ARCH)-linux-gnu.2.28" $(BIN)/python -m build --no-isolation
	$(BIN)/auditwheel repair --plat manylinux_2_28_$(ARCH) --only-plat --wheel-dir dist dist/*-linux_$(ARCH).whl
	rm dist/*-linux_$(ARCH).whl

generate: tools
	go generate ./...
	notices=$$(.ci/notices) && printf '%s\n' "$$notices" >THIRD_PARTY_NOTICES

clean:
	rm -rf build dist python/*.egg-info python/aiter_go/*.so

.venv/.installed: pyproject.toml | tools
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	flock .venv $(BIN)/pip install --disable-pip-version-check --editable ".[dev,models,plot]"
	touch $@

# Checked before gigabytes of torch are downloaded.
tools:
	@command -v go >/dev/null || { echo "Go 1.26 or newer is needed: see https://go.dev/doc/install"; exit 1; }
	@command -v $(firstword $(CC)) >/dev/null || { echo "A C compiler is needed: install gcc or clang, or set CC"; exit 1; }
