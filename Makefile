PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLUSTER := deploy/local-cluster
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# The tests start hundreds of processes, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: demo test test-all lowest-test large-test libraries-test fuzz soak cluster-images \
	cluster-test quick-cluster-test lint bench cluster-bench docs protos dashboards

demo: $(VENV)/.installed
	$(BIN)/stc demo

# CONTRIBUTING.md describes the tests. ARGS goes to pytest.
test: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m 'not slow and not model' $(ARGS)

test-all: $(VENV)/.installed-exports $(VENV)-kserve/.installed
	$(BIN)/$(PYTEST) -m 'slow or model' $(ARGS)

# Tests that between them use each dependency, at its lower bound in pyproject.toml.
LOWEST_TESTS := \
	tests/compiler/frontend/test_element_types.py tests/compiler/frontend/test_fp16_types.py \
	tests/formats/test_stcm_files.py tests/tools/test_terminal.py \
	tests/tasks/images/test_image_decoding.py tests/serving/backends/test_image_backend.py \
	tests/sources/test_sources.py tests/sources/test_downloads.py \
	tests/serving/api/kserve/grpc/test_service.py tests/serving/api/kserve/http/test_routes.py \
	tests/serving/api/text/test_completions.py \
	tests/serving/api/test_health.py tests/serving/commands/test_demo.py \
	tests/serving/telemetry/test_metrics.py tests/serving/repository/test_config.py \
	tests/serving/models/test_cache.py tests/daemonkit \
	tests/deviceplugin/kubelet/test_registration.py tests/deviceplugin/test_config.py \
	tests/deviceplugin/node/test_api_server.py
lowest-test: $(VENV)-lowest/.installed
	$(VENV)-lowest/bin/$(PYTEST) -m 'not model' $(LOWEST_TESTS) $(ARGS)

# BERT, ViT, GPT-2, SmolLM2, Whisper and Kokoro: 5 GB in the cache. Whisper's speech needs espeak-ng.
# Also all the JIT's tests on three Arm CPUs: see tests/emulator/test_aarch64.py.
large-test: $(VENV)/.installed-boosting $(VENV)-genai/.installed $(VENV)-optimum/.installed
	$(BIN)/pytest -m large --ignore=tests/libraries $(ARGS)

# optimum, fastembed, rapidocr, magika and piper on the card. Whisper's speech needs espeak-ng.
libraries-test: $(VENV)/.installed-dev $(VENV)-libraries/.installed
	$(BIN)/pytest -m large tests/libraries $(ARGS)

# Ten minutes for each fuzzer. A failure prints its FUZZ_SEED, with which it happens again.
FUZZ_SECONDS ?= 600
fuzz: $(VENV)/.installed-dev
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest --timeout=0 tests/fuzz $(ARGS)

# A daemon under load, faults and reloads.
SOAK_SECONDS ?= 1200
soak: $(VENV)/.installed-dev
	SOAK_SECONDS=$(SOAK_SECONDS) $(BIN)/pytest --timeout=0 tests/soak/test_soak.py $(ARGS)

# These need root, and the programs that deploy/local-cluster/install fetches.
cluster-images: $(VENV)/.installed-dev
	$(CLUSTER)/build-images $(BIN)/python $(EARLIER_RELEASE)

E2E := $(CLUSTER)/run sh -c 'exec "$$@" --kubeconfig="$$KUBECONFIG"' - \
	$(BIN)/pytest --exitfirst --on-node=$(CLUSTER)/on-node \
	--restart-kubelet='pkill --pidfile /run/kubelet.pid' --own-address=10.200.0.1 \
	--restart-api-server='pkill -KILL --pidfile /run/kube-apiserver.pid'

# DRA's tests run again on a cluster with its alpha gates. Status 5 means that ARGS chose none.
cluster-test: EARLIER_RELEASE := 1f0a8f6
cluster-test: cluster-images
	$(E2E) tests/e2e --earlier-release=$(EARLIER_RELEASE) $(ARGS)
	CLUSTER_DRA_GATES=true $(E2E) tests/e2e/test_dra.py $(ARGS) || [ $$? = 5 ]

quick-cluster-test: cluster-images
	$(E2E) tests/e2e -m 'not long' $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The streams' speech needs espeak-ng.
bench: $(VENV)/.installed-bench $(VENV)-kserve/.installed $(VENV)-mlserver/.installed \
		$(VENV)-optimum/.installed $(VENV)-libraries/.installed $(VENV)-genai/.installed \
		$(VENV)-llama/.installed
	$(BIN)/python -m benchmarks.runtime.latency
	$(BIN)/python -m benchmarks.runtime.loading
	$(BIN)/python -m benchmarks.runtime.overheads
	$(BIN)/python -m benchmarks.runtime.interrupts
	$(BIN)/python -m benchmarks.serving.loadgen
	$(BIN)/python -m benchmarks.runtime.streams
	$(BIN)/python -m benchmarks.runtime.libraries
	$(BIN)/python -m benchmarks.compiler.graph_sizes
	$(BIN)/python -m benchmarks.compiler.large_models
	$(BIN)/python -m benchmarks.compiler.estimates
	$(BIN)/python -m benchmarks.compiler.schedules
	$(BIN)/python -m benchmarks.runtime.fft
	$(BIN)/python -m benchmarks.runtime.forests
	$(BIN)/python -m benchmarks.runtime.narrow_weights
	$(BIN)/python -m benchmarks.generation.speed
	$(BIN)/python -m benchmarks.generation.perplexity
	$(BIN)/python -m benchmarks.k8s.plugin
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.serving.embeddings
	$(BIN)/python -m benchmarks.serving.misuse

cluster-bench: cluster-images
	$(CLUSTER)/run $(BIN)/python -m benchmarks.k8s.cluster

# Run this after changing an operator, an option, a metric, a chart value or a public name.
docs: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.reference

# Run this after editing a .proto file.
protos: $(VENV)/.installed-dev
	for proto in $$(git ls-files '*.proto'); do \
		$(BIN)/python -m grpc_tools.protoc -I $$(dirname $$proto) -I serving/repository --include_imports \
			--descriptor_set_out=$${proto%.proto}.binpb $$(basename $$proto) || exit; \
	done

# Run this after editing helm/dashboards.
dashboards: $(VENV)/.installed-dev
	$(BIN)/python -m helm.dashboards

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

# Little of these packages is ever imported, so their bytecode is left to Python.
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev]' --no-compile
	touch $@ $(VENV)/.installed

$(VENV)/.installed-exports: $(VENV)/.installed-dev
	$(PIP_INSTALL) '.[exports]' --no-compile
	touch $@

$(VENV)/.installed-boosting: $(VENV)/.installed-exports
	$(PIP_INSTALL) '.[boosting]' --no-compile
	touch $@

$(VENV)/.installed-bench: benchmarks/requirements/bench.txt $(VENV)/.installed-exports
	$(BIN)/pip install --quiet --no-deps --requirement $<
	touch $@

$(VENV)-lowest/.installed: pyproject.toml constraints.txt scripts/lowest_constraints.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python scripts/lowest_constraints.py > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt \
		--editable '.[s3]' hypothesis onnxruntime openai pytest pytest-timeout pytest-xdist \
		safetensors scikit-image 'tritonclient[grpc,http]'
	touch $@

# One command installs the package and the libraries, so it fails if their requirements conflict.
$(VENV)-libraries/.installed: pyproject.toml $(addprefix benchmarks/requirements/,libraries.txt optimum.txt)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable . --requirement benchmarks/requirements/libraries.txt
	touch $@

# KServe and MLServer each need an environment of their own: their protobuf names collide with
# each other's and with tritonclient's. So does optimum, which needs an older transformers.
$(VENV)-%/.installed: benchmarks/requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@
