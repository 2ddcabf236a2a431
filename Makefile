# Needs Python 3.11 or later, and make. Every target installs what it needs, once.

PYTHON ?= python3
BIN := .venv/bin
# Each worker holds several frameworks and models, so more of them cost memory and gain little.
JOBS ?= 2
# Of the sample that `make score` takes. The outcomes of 0 are stored.
SEED ?= 0
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder --parity
# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The demo needs only the first.
BASE := .venv/.base
VENV := .venv/.installed
CHECKPOINTS := .cache/wav2vec2/finetuned.pt
ENVIRONMENTS := $(foreach name,fairseq tools py38 oldest llama converter optimum timm browser,.envs/$(name)/.installed)

packages.fairseq := python=3.10 fairseq pytorch-cpu
packages.llama := python=3.11 llama-cpp-python jinja2
# timm imports torchvision, which .venv must lack: processors have to work without it.
packages.timm := python=3.11 timm torchvision pytorch-cpu pillow safetensors onnx
# With the libraries that a machine without a desktop lacks.
packages.browser := firefox geckodriver gtk3 nss alsa-lib dbus fonts-conda-forge
packages.tools := actionlint
# The oldest interpreter that a worker runs in, and the lower bounds in pyproject.toml.
packages.py38 := python=3.8 numpy=1.17
packages.oldest := python=3.10 pytest=8.0.0 numpy=1.23.0

# For `make bounds`: the lower bound of each extra, apart where the extras need different releases
# of ml_dtypes or transformers. torch is conda-forge's, which has a build without CUDA.
packages.lowest := python=3.11 pip pytorch-cpu=2.1.0 numpy=1.26.4
pins.lowest := numpy==1.26.4 transformers==4.40.0 huggingface-hub==0.23.0 h5py==3.8.0 \
	jax==0.5.0 flax==0.10.1 onnx==1.16.0 onnxruntime==1.18.0 py-rattler==0.15.0 \
	diffusers==0.28.0
suite.lowest := tests/bounds tests/cli/test_env.py --ignore tests/bounds/test_keras.py
packages.lowest-keras := python=3.11 pip pytorch-cpu=2.1.0 numpy=1.23.5
pins.lowest-keras := numpy==1.23.5 keras==3.0.0 tensorflow-cpu==2.16.1
suite.lowest-keras := tests/bounds/test_keras.py
packages.lowest-mlx := python=3.11 pip
pins.lowest-mlx := mlx==0.32.5 mlx-lm==0.32.2 'mlx[cpu]' -r requirements-torch.txt
suite.lowest-mlx := tests/backends/test_mlx.py
packages.lowest-gguf := python=3.11 pip llama-cpp-python=0.3.16 jinja2
pins.lowest-gguf := gguf==0.17.1 transformers sentencepiece -r requirements-torch.txt
suite.lowest-gguf := tests/backends/test_gguf.py
# It has torchvision, so transformers chooses its other processors there.
packages.lowest-folders := python=3.11 pip timm=1.0.27 torchvision pytorch-cpu
pins.lowest-folders := peft==0.22.0 sentence-transformers==6.3.0 onnx onnxruntime
suite.lowest-folders := $(foreach name,adapters sentence_embeddings timm_folders media,tests/verdict/test_$(name).py) \
	-k "not diffusers and not gguf and not without_timm"
# Older than the extras allow: Keras 2, and torch in a worker, with and without the float64 rerun.
packages.keras2 := python=3.11 pip pytorch-cpu=2.1.0 numpy=1.26.4
pins.keras2 := numpy==1.26.4 tensorflow-cpu==2.15.1
suite.keras2 := tests/backends/test_keras_2.py
packages.torch1.9 := python=3.8 pytorch-cpu=1.9.1
packages.torch1.13 := python=3.8 pytorch-cpu=1.13.1
OLD_WORKERS := torch1.9 torch1.13

.PHONY: help demo test quick lint examples score bench bounds gpu install

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

demo: $(BASE) $(CHECKPOINTS) ## Show a correct port passing, and one with a planted fault failing
	$(BIN)/python examples/demo.py

test: $(VENV) ## Lint, then run every test and every example but GGUF and Ludwig
	@# On a fresh machine each takes one core for a minute or more, so they share that time.
	$(MAKE) lint & linting=$$!; $(MAKE) install && wait $$linting
	@# The examples are few and slow, so they start first. The test of the demo runs the quickstart.
	$(PYTEST) examples tests $(foreach name,ludwig gguf quickstart,--ignore examples/$(name)) \
		$(foreach name,finetuned[eager] pretrained,--deselect 'examples/wav2vec2/test_port.py::test_$(name)')

quick: install ## Run the tests that need no pretrained weights, TensorFlow or JAX
	$(PYTEST) tests -m "not slow"

lint: $(VENV) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: install .envs/ludwig/.installed ## Run every example
	$(PYTEST) examples --ignore examples/ludwig
	OMP_NUM_THREADS=1 .envs/ludwig/bin/python -m pytest --parity examples/ludwig

score: install .envs/libraries/.installed .envs/independent/.installed ## Hold a sample of every benchmark against its stored outcomes; FULL=1 for all
	$(BIN)/python -m benchmarks.score --jobs $(JOBS) --seed $(SEED) $(if $(filter 1,$(FULL)),--full)

bench: install ## Measure speed and memory; wants a quiet machine
	set -e; for script in $(wildcard benchmarks/[a-z]*.py); do \
		$(BIN)/python -m benchmarks.$$(basename $$script .py); \
	done

bounds: bounds-lowest bounds-lowest-keras bounds-lowest-mlx bounds-lowest-gguf bounds-lowest-folders bounds-keras2 ## Test the oldest release of each extra

bounds-lowest-gguf: .envs/llama/.installed .envs/converter/.installed .envs/oldest/.installed
bounds-lowest-folders: .envs/optimum/.installed .envs/timm/.installed
bounds-lowest: $(OLD_WORKERS:%=.envs/%/.installed)

# Both installers do nothing when the pins are met, so a changed pin takes effect.
bounds-%: | $(VENV)
	$(BIN)/parity env .envs/$* $(packages.$*)
	.envs/$*/bin/python -m pip install --quiet -e . pytest==8.0.0 hypothesis $(pins.$*)
	OMP_NUM_THREADS=1 WORKER_ENVIRONMENTS="$(OLD_WORKERS)" .envs/$*/bin/python -m pytest $(suite.$*)

# Unless told otherwise, JAX would take most of the GPU's memory from the other two.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu: $(VENV) ## Run the tests that use an accelerator, and stop if there is none
	@$(BIN)/python -m tests.devices.accelerators
	$(BIN)/python -m pytest tests/devices

install: $(VENV) $(ENVIRONMENTS) $(CHECKPOINTS) ## Only install

$(BASE): requirements-torch.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "The tests need Python 3.11 or later: run 'make PYTHON=python3.11 ...'."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-torch.txt
	$(BIN)/python -m pip install --quiet --no-compile -e '.[hf,env]'
	touch $@

$(VENV): $(BASE) requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	@# It asks for TensorFlow's GPU build.
	$(BIN)/python -m pip install --quiet --no-compile --no-deps 'tf-keras~=2.22.0'
	@# pip would compile on one core. Some packages ship files for other versions of Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

.envs/%/.installed: | $(BASE)
	$(BIN)/parity env $(@D) $(packages.$*)
	touch $@

# Other people's model code, without the pins that would change the frameworks.
.envs/libraries/.installed: benchmarks/conversions/requirements.txt | $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) -r $<
	touch $@

.envs/independent/.installed: benchmarks/independent/requirements.txt \
		$(wildcard benchmarks/independent/*/requirements.txt) | $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) -r $<
	touch $@

# What llama.cpp's convert_hf_to_gguf.py was written for, in front of the packages in .venv.
.envs/converter/.installed: | $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade --no-compile --no-warn-conflicts \
		--target $(@D) 'transformers~=4.57' 'mistral-common~=1.8' gguf==0.18.0
	touch $@

# optimum's exporter, and the releases that it imports. It runs in front of .envs/converter.
.envs/optimum/.installed: | .envs/converter/.installed
	$(BIN)/python -m pip install --quiet --upgrade --no-compile --no-deps --target $(@D) \
		'optimum~=2.1.0' optimum-onnx==0.1.0 sentence-transformers==5.1.2 diffusers==0.35.2 \
		peft==0.17.1
	touch $@

.envs/ludwig/.installed: | $(VENV)
	$(BIN)/python examples/ludwig/setup_env.py
	touch $@

$(CHECKPOINTS): | $(BASE) .envs/fairseq/.installed
	$(BIN)/python -m fixtures.wav2vec2
