# Every target sets up what it needs in .venv.
# It prefers the Python of .python-version: the newest for which ONNX Runtime has a build.
PREFERRED = python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED) -V >/dev/null 2>&1 && echo $(PREFERRED) || echo python3)
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
READY = $(VENV)/.ready
RUN = PATH="$(BIN):$$PATH"
export DATA IMAGES SOURCE METHOD MODEL CONFIG

.PHONY: demo test test-fast coverage lint bundle starter backbone reproduce ablation \
	test-arm test-backbone test-oldest test-provider test-reference \
	bench bench-engines bench-evidence bench-faults bench-fine-tuned bench-grids bench-interfaces \
	bench-streaming bench-distillation bench-training

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet --editable ".[dev]"
	touch $@

# Train, run, stream and watch. Takes DATA=directory-or-csv, SOURCE=video-or-camera and METHOD=name.
demo: $(READY)
	@$(RUN) python deploy/demo.py

# The tests start hundreds of interpreters, which must not each compile their imports.
test test-fast test-oldest coverage: export PYTHONDONTWRITEBYTECODE =
# Many slow tests mostly wait, so one worker more than there are cores keeps two cores busy.
WORKERS ?= 3
# `--cache-clear` rebuilds the shared models, which pytest otherwise keeps until the source changes.
ALL_TESTS = pytest -n $(WORKERS) --dist worksteal --cache-clear

test: $(READY)
	$(RUN) $(ALL_TESTS)

# Everything that is not marked `slow`.
test-fast: $(READY)
	$(RUN) pytest -n 2 --dist worksteal -m "not slow"

# Branch coverage. Compiled kernels cannot be traced, so their quick tests run again without the JIT.
SLOW_WITHOUT_JIT = 512 or large_frames or flat_image
coverage: $(READY)
	$(RUN) coverage erase
	$(RUN) coverage run -m $(ALL_TESTS)
	$(RUN) NUMBA_DISABLE_JIT=1 coverage run -m pytest -n 2 -m "not slow" \
		-k "not ($(SLOW_WITHOUT_JIT))" \
		tests/edge/features tests/edge/imaging tests/edge/quality/test_occlusion.py
	$(RUN) coverage combine --quiet
	$(RUN) coverage report

# The aarch64 bundle on an emulated Raspberry Pi 4. Needs qemu-user-static; takes MODEL=file.
test-arm: $(READY)
	$(RUN) pytest -s tests/deploy/emulated.py

# The tests on Python 3.10, with the oldest libraries that pyproject.toml allows.
# It finds 3.10 on PATH or in pyenv; OLDEST_PYTHON=program names another.
OLDEST_PYTHON ?= 3.10
test-oldest: $(READY)
	$(RUN) PYENV_VERSION=3.10 uv venv --clear --seed --no-python-downloads \
		--python $(OLDEST_PYTHON) build/oldest
	$(RUN) uv pip install --python build/oldest --resolution lowest-direct --editable ".[dev]"
	PATH="$(abspath build/oldest)/bin:$$PATH" $(ALL_TESTS)

# An environment whose ONNX Runtime has OpenVINO. That build needs x86-64, and Python 3.13 or older.
OPENVINO_PYTHON ?= 3.13
build/openvino/.ready: $(READY)
	$(RUN) PYENV_VERSION=3.13 uv venv --clear --no-python-downloads \
		--python $(OPENVINO_PYTHON) $(@D)
	$(RUN) uv pip install --python $(@D) --editable ".[dev]" openvino
	$(RUN) uv pip uninstall --python $(@D) onnxruntime
	$(RUN) uv pip install --python $(@D) onnxruntime-openvino
	touch $@

# The same provider as a plugin for the newest ONNX Runtime.
build/plugin/.ready: $(READY)
	$(RUN) uv pip install --python "$(BIN)/python" --target $(@D) onnxruntime-ep-openvino
	touch $@

test-provider: build/openvino/.ready build/plugin/.ready
	build/openvino/bin/pytest -s tests/edge/backends/on_openvino.py
	$(RUN) PYTHONPATH="$(abspath build/plugin)" pytest -s tests/edge/backends/on_openvino.py

# An environment with PyTorch, which takes some 6 GB. Only the next four targets need it.
build/torch/.ready: $(READY)
	$(RUN) uv venv --clear --python "$(BIN)/python" $(@D)
	$(RUN) uv pip install --python $(@D) --editable ".[dev]" timm torch transformers
	touch $@

# Distil and quantize the bundled network; see docs/backbone.md. Takes IMAGES=directory and FLAGS=.
backbone: build/torch/.ready
	build/torch/bin/python -m backbone "$${IMAGES:?Name a directory, as in IMAGES=photos}" $(FLAGS)

test-backbone: build/torch/.ready
	build/torch/bin/pytest tests/backbone/distillation.py

# Our DINOv2 graph beside its publisher's code.
test-reference: build/torch/.ready
	build/torch/bin/pytest -s tests/export/reference.py

bench-fine-tuned: build/torch/.ready
	build/torch/bin/python -m benchmarks.fine_tuned

# An offline installer in dist/. Takes MODEL=file or "a=file b=file", ARCH=, BOARD_PYTHON=, CONFIG=.
ARCH ?= aarch64
BOARD_PYTHON ?= 3.11
bundle: $(READY)
	@$(RUN) python deploy/bundle.py "$${MODEL:?Name the model, as in MODEL=scenes.model}" \
		--arch $(ARCH) --python $(BOARD_PYTHON) $${CONFIG:+--config "$$CONFIG"}

lint: $(READY)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

# The benchmarks need SCENEWISE_DATA, SCENEWISE_PEER and a quiet machine; see docs/performance.md.
bench: $(READY)
	$(RUN) python -m benchmarks.headline
	$(RUN) python -m benchmarks.grouping
	$(RUN) python -m benchmarks.near_duplicates
	$(RUN) python -m benchmarks.papers
	$(RUN) python -m benchmarks.keyframes
	$(RUN) python -m benchmarks.cuts build/bench/hybrid.model build/bench/accurate.model
	$(RUN) python -m benchmarks.several_models

bench-interfaces: $(READY)
	$(RUN) python -m benchmarks.interfaces

STARTER = mkdir -p build && rm -f build/outdoor.model && \
	$(RUN) scenewise starter --out build/outdoor.model

bench-engines: build/openvino/.ready
	$(STARTER)
	$(RUN) python -m benchmarks.engines build/outdoor.model
	build/openvino/bin/python -m benchmarks.engines build/outdoor.model

bench-streaming: $(READY)
	$(STARTER)
	$(RUN) python -m benchmarks.streaming build/outdoor.model
	$(RUN) python -m benchmarks.stalls build/outdoor.model
	$(RUN) python -m benchmarks.process build/outdoor.model

bench-training: $(READY)
	$(RUN) python -m benchmarks.training
	$(RUN) python -m benchmarks.evaluation

bench-distillation: $(READY)
	$(RUN) python -m benchmarks.distillation
	$(RUN) python -m benchmarks.suggestions

# Wrong `ok` labels with few training places, and behind a covered or sideways camera.
bench-evidence: $(READY)
	$(RUN) python -m benchmarks.evidence

bench-grids: $(READY)
	$(RUN) python -m benchmarks.grids

# Frozen, covered and sheared cameras. Needs SCENEWISE_DATA and ffmpeg.
bench-faults: $(READY)
	$(RUN) python -m benchmarks.freezes
	$(RUN) python -m benchmarks.occlusion
	$(RUN) python -m benchmarks.stride

ablation: $(READY)
	$(RUN) python -m benchmarks.ablation

# Refit the parts that `scenewise starter` ships.
starter: $(READY)
	mkdir -p build
	$(RUN) scenewise train "$${SCENEWISE_DATA:?Set it to the directory that holds scenes8}/scenes8" \
		--method hybrid --out build/starter.model
	$(RUN) python -m scenewise_trainer.training.starter build/starter.model

# Each paper's protocol, for the tables of docs/papers.md. Needs SCENEWISE_DATA; takes PARTS=.
reproduce: $(READY)
	$(RUN) python -m benchmarks.reproduce $(PARTS)
