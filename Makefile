PYTHON ?= python3
# PYENV_VERSION lets pyenv's shims find a version other than the one in .python-version.
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
COLAB_PYTHON ?= PYENV_VERSION=3.13 python3.13
BIN := .venv/bin
# A checksum of the interpreter's version and location, which is empty if it is missing or too old.
PYTHON_ID := $(shell $(PYTHON) -c 'import sys, zlib; assert sys.version_info >= (3, 12); \
	print(zlib.crc32(f"{sys.version} {sys.base_prefix}".encode()))' 2>/dev/null)
ifeq ($(PYTHON_ID),)
$(error Python 3.12 or later is required, but `$(PYTHON) --version` gives "$(shell $(PYTHON) --version 2>&1 | head -n 1)"; set PYTHON to a newer one)
endif
# This file exists only once this interpreter's install has succeeded.
READY := .venv/.installed-$(PYTHON_ID)
UNIT_TESTS := not real and not slow and not trial
# Most tests are bound by Python, not by matrix products, so they run in single-threaded processes.
WORKERS ?= 2
SINGLE_THREAD := OMP_NUM_THREADS=1
# Every test target gets an empty cache of its own, and keeps its runs out of the checkout.
ISOLATED = scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && KIT_CACHE=$$scratch/cache KIT_RUN_DIR=$$scratch/run
# Kernels do not see pytest's warning filters. Python 3.15 reads a module name between slashes as a regular expression.
STRICT_WARNINGS := PYTHONWARNINGS='error::FutureWarning,error::DeprecationWarning:/kit[.].*/'
NBVAL = TQDM_DISABLE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 $(STRICT_WARNINGS) $(BIN)/pytest --nbval-lax --nbval-current-env
QUICK := notebooks/*.ipynb notebooks/numeric notebooks/bias/0[12]*.ipynb notebooks/contrastive/0[1-46]*.ipynb \
	notebooks/beyond/0[12]*.ipynb notebooks/basics
TRAINING := notebooks/codebook notebooks/bias/03*.ipynb notebooks/contrastive/05*.ipynb notebooks/beyond/03*.ipynb
# All of those would take half of CI's time.
TRAINING_IN_CI := notebooks/bias/03*.ipynb

.PHONY: install run lab check test test-slow test-stability test-browser test-bart test-install test-colab test-offline \
	test-compatibility stamp bench bench-gpu bench-scale bench-notebooks notebooks api-page results results-people test-null test-paper test-training

install: $(READY)

run: $(READY)
	@$(BIN)/kit run quickstart

lab: $(READY)
	$(BIN)/jupyter lab notebooks

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(SINGLE_THREAD) $(BIN)/pytest -q -n $(WORKERS) -m "$(UNIT_TESTS)"

test: check
	$(SINGLE_THREAD) $(BIN)/pytest -q -n $(WORKERS) -m "real and not slow"
	$(ISOLATED) $(SINGLE_THREAD) $(NBVAL) -q -n $(WORKERS) --dist loadfile $(QUICK)

test-slow: $(READY)
	$(SINGLE_THREAD) $(BIN)/pytest -q -n $(WORKERS) -m slow
	$(ISOLATED) $(NBVAL) -q $(TRAINING_IN_CI)

test-training: $(READY)
	$(ISOLATED) $(NBVAL) -q $(TRAINING)

test-paper: $(READY)
	$(SINGLE_THREAD) $(BIN)/pytest -q -n $(WORKERS) tests/notebooks/test_paper_*.py

test-null: $(READY)
	$(SINGLE_THREAD) $(BIN)/pytest -q -n $(WORKERS) tests/notebooks/test_null_*.py

# The oldest supported Python, with the latest transformers, as `pip install .` resolves it.
test-compatibility:
	$(ISOLATED) && $(OLDEST_PYTHON) -m venv $$scratch/env && \
	$$scratch/env/bin/pip install --quiet --no-compile --editable ".[remote,sweep,test]" && \
	$(SINGLE_THREAD) $$scratch/env/bin/pytest -q -n $(WORKERS) -m "not slow and not trial and not lens"

# The stored outputs must not depend on the thread count or the processor's vector instructions.
test-stability: $(READY)
	$(ISOLATED) $(NBVAL) -q $(QUICK)
	$(ISOLATED) ATEN_CPU_CAPABILITY=default $(NBVAL) -q $(QUICK)

test-browser: $(READY)
	$(BIN)/pytest -q tests/browser

test-bart: $(READY)
	$(BIN)/pytest -q tests/notebooks/test_notebooks.py -m trial

test-install: $(READY)
	$(BIN)/pytest -q tests/installs/test_fresh.py

# Takes about 8 GB of disk while it runs, since Colab's torch is a CUDA build.
test-colab: $(READY)
	$(ISOLATED) && $(COLAB_PYTHON) -m venv $$scratch/colab && export TESTED_PYTHON=$$scratch/colab/bin/python && \
	$$TESTED_PYTHON -m pip install --quiet --no-compile -r tests/installs/colab.txt && \
	$(BIN)/pytest -q tests/installs/test_colab.py tests/browser

# Every notebook with its defaults, once the models are cached. Nothing listens on that port.
test-offline: $(READY)
	$(ISOLATED) http_proxy=http://127.0.0.1:9 https_proxy=http://127.0.0.1:9 no_proxy= $(NBVAL) -q $(or $(ONLY),notebooks)

stamp: $(READY)
	$(BIN)/python scripts/stamp.py "$$URL" $(BRANCH)

bench-scale: $(READY)
	$(BIN)/python -m tests.benchmarks.scale

bench-notebooks: $(READY)
	$(BIN)/python -m tests.benchmarks.notebooks $(ONLY)

bench: $(READY)
	$(BIN)/pip install --quiet --ignore-requires-python -r tests/benchmarks/requirements.txt
	$(BIN)/python -m tests.benchmarks $(ONLY)

# On a GPU image that already has torch, `python -m tests.benchmarks.gpu` needs no .venv.
bench-gpu: $(READY)
	$(BIN)/python -m tests.benchmarks.gpu $(ONLY)

notebooks: $(READY)
	$(BIN)/python -m scripts.refresh_notebooks $(ONLY)

api-page: $(READY)
	$(BIN)/python -m scripts.write_api_page

results: $(READY)
	$(BIN)/python -m scripts.record_results $(ONLY)
	$(BIN)/python -m scripts.update_figures

results-people: $(READY)
	$(BIN)/python data/check_people.py

$(READY): requirements.txt pyproject.toml
	@test -f $@ || { echo "Creating a new .venv, which takes a few minutes."; $(PYTHON) -m venv --clear .venv; }
	@rm -f $@
	$(BIN)/pip install --quiet -r requirements.txt
	@touch $@
