# The first of these that runs: the pinned version, for which every extra has a build, and then newer ones.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3.15; do $$name -c '' 2>/dev/null && echo $$name && exit; done; echo python3)
PYTHON := $(PYTHON)
PEERS ?= $(HOME)/.cache/workbench-peers
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --only-binary :all: --constraint constraints.txt --editable
IDENTIFY := -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.implementation.cache_tag)'

.PHONY: setup lab test notebooks peers bench learning FORCE

setup: .venv/.ready

# Left untouched, and so up to date, if .venv runs on the chosen interpreter.
.venv/pyvenv.cfg: FORCE
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("workbench needs Python 3.14 or newer, and $(PYTHON) is %d.%d. Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.14" % sys.version_info[:2])'
	@[ "$$($(BIN)/python $(IDENTIFY) 2>/dev/null)" = "$$($(PYTHON) $(IDENTIFY))" ] || $(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }

# Markers in pyproject.toml leave out the libraries that have no build for this interpreter.
.venv/.ready: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) '.[box2d,dev,lab,minari,openspiel,ray,robotics,tensorboard]'
	touch .venv/.lab-ready $@

# The notebooks need no other extra. One of them trains on MinAtar.
.venv/.lab-ready: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) '.[lab]' minatar
	touch $@

lab: .venv/.lab-ready
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/01-quick-start.ipynb

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadscope --nbval --nbval-current-env notebooks/*.ipynb tests

notebooks: setup
	$(BIN)/python notebooks/refresh.py notebooks/*.ipynb

# The peers conflict with each other, so each group has its own environment, on a Python that it has builds for.
peers: $(PEERS)/.ready

CONDA := micromamba create -y -c conda-forge -p

$(PEERS)/.ready: Makefile
	$(CONDA) $(PEERS)/sb3 python=3.11 pip
	$(PEERS)/sb3/bin/pip install torch stable-baselines3 sb3-contrib sbx-rl cpprb mctx open_spiel
	$(CONDA) $(PEERS)/tianshou python=3.11 pip
	$(PEERS)/tianshou/bin/pip install torch tianshou
	$(CONDA) $(PEERS)/lightzero python=3.11 pip
	$(PEERS)/lightzero/bin/pip install --prefer-binary --requirement benchmarks/lightzero-requirements.txt
	$(PEERS)/lightzero/bin/pip install --no-deps DI-engine==0.5.3 lightzero==0.2.0
	$(CONDA) $(PEERS)/mlagents python=3.10.12 pip pytorch-cpu=2.1 numpy=1.23.5 'setuptools<80'
	$(PEERS)/mlagents/bin/pip install --no-deps mlagents==1.1.0 mlagents-envs==1.1.0
	$(PEERS)/mlagents/bin/pip install numpy==1.23.5 'protobuf<3.21' pillow h5py grpcio cloudpickle pyyaml attrs 'cattrs<1.7' 'tensorboard<2.19'
	$(CONDA) $(PEERS)/jax python=3.14 pip
	$(PEERS)/jax/bin/pip install rejax
	$(PEERS)/jax/bin/pip install --no-deps gymnax==0.0.9
	$(CONDA) $(PEERS)/rltools python=3.14 pip
	$(PEERS)/rltools/bin/pip install 'rltools[mkl]' gymnasium
	$(CONDA) $(PEERS)/d3rlpy python=3.12 pip
	$(PEERS)/d3rlpy/bin/pip install d3rlpy mujoco imageio
	$(CONDA) $(PEERS)/imitation python=3.12 pip
	$(PEERS)/imitation/bin/pip install imitation 'setuptools<80'
	touch $@

bench: setup peers
	$(BIN)/python benchmarks/replay.py --peers $(PEERS)
	$(BIN)/python benchmarks/training.py --peers $(PEERS)
	$(BIN)/python benchmarks/many_envs.py --peers $(PEERS)
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/solve.py --peers $(PEERS)
	$(BIN)/python benchmarks/wide.py --peers $(PEERS)
	$(BIN)/python benchmarks/search.py --peers $(PEERS)
	$(BIN)/python -m benchmarks.mctx_agreement --peers $(PEERS)
	$(BIN)/python benchmarks/cloning.py scale recordings speed --peers $(PEERS)
	$(BIN)/python benchmarks/from_data.py d3rlpy-speed --peers $(PEERS)
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/studies.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.widgets

learning: setup peers
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/zoo.py
	$(BIN)/python benchmarks/cloning.py clones mountain
	$(BIN)/python benchmarks/from_data.py
	$(BIN)/python -m benchmarks.games
	$(BIN)/python -m benchmarks.planning --peers $(PEERS)
