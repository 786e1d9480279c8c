# Each stack is a virtual environment in .venv/, with one framework and the patched upstreams built for it.
PYTHON ?= python3
PYTEST_FLAGS ?=
LANES ?= 2
OTHER_TORCHES ?= $(HOME)/.cache/grace_dl_torches
UPSTREAM_FLAGS ?=
STACKS := torch tensorflow mxnet legacy
TORCH := .venv/torch/bin

# A suite is a folder of tests/. `make test` starts them in this order, the longest first, and then any others.
LONGEST := on_horovod on_ddp with_tensorflow faults programs on_byteps cuda trainers updates core sharded legacy with_mxnet across_frameworks
FOLDERS := $(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/test_*.py))))
SUITES := $(filter $(FOLDERS),$(LONGEST)) $(filter-out $(LONGEST),$(FOLDERS))

SUITES_tensorflow := with_tensorflow
SUITES_mxnet := with_mxnet
SUITES_legacy := legacy
SUITES_cuda := cuda
SUITES_across := $(filter $(FOLDERS),across_frameworks docs)
SUITES_torch := $(filter-out $(foreach group,tensorflow mxnet legacy cuda across,$(SUITES_$(group))),$(SUITES))

ENVS := $(STACKS:%=env-%)
TESTS := $(STACKS:%=test-%) test-cuda test-across

stack_of = $(or $(filter $(STACKS),$(1:with_%=%)),torch)
pytest = .venv/$(call stack_of,$(firstword $1))/bin/python -m pytest $(PYTEST_FLAGS) $(1:%=tests/%)

.PHONY: test-mpi test-newest-torch test-oldest-torch test-upstreams
.PHONY: help demo test test-tritons lint env-cuda ready-torch $(ENVS) $(TESTS) $(SUITES:%=suite-%)
# `make test` has lanes of its own, and a build uses every core.
.NOTPARALLEL:
.SECONDARY:

help:
	@echo "make demo        build a patched Horovod, and train on it with and without compression"
	@echo "make env-STACK   set up one stack in .venv/STACK: $(STACKS)"
	@echo "make test        set up every stack and run every test, LANES=$(LANES) suites at a time"
	@echo "make test-GROUP  the same for one group of suites: $(TESTS:test-%=%)"
	@echo "make test-tritons  the GPU kernels' tests under the Tritons of other PyTorch releases"
	@echo "make test-mpi    the Horovod suite under horovodrun --mpi, then under mpirun"
	@echo "make test-newest-torch, test-oldest-torch  other PyTorch releases, in environments in $(OTHER_TORCHES)"
	@echo "make test-upstreams  Horovod's and BytePS's own tests, compared with their known results"
	@echo "make lint        ruff, mypy and shellcheck"

demo: .venv/torch/installed
	$(TORCH)/grace-dl build horovod
	$(TORCH)/grace-dl demo

# The lock is there because every editable install writes grace_dl.egg-info in this folder.
.venv/%/installed: requirements/%.txt $(wildcard requirements/test/*.txt) pyproject.toml setup.py
	PYTHON="$(PYTHON)" scripts/create_venv.sh $*
	.venv/$*/bin/python -m pip install --quiet numba \
	    $(addprefix --requirement=,$< requirements/test/all.txt $(wildcard requirements/test/$*.txt))
	flock .venv/lock .venv/$*/bin/python -m pip install --quiet --editable .
	touch $@

# `grace-dl build` returns at once if what is installed is what it would build.
env-torch env-tensorflow env-mxnet: env-%: .venv/%/installed
	.venv/$*/bin/grace-dl build horovod
	.venv/$*/bin/grace-dl build byteps

env-legacy: .venv/legacy/installed
	.venv/legacy/bin/grace-dl build horovod==0.18.2

env-cuda: .venv/torch/installed
	$(TORCH)/python -m pip install --quiet --requirement requirements/cuda.txt

# Compiles once what every rank of a launch would compile for itself. Stacks of one Python version share the results.
ready-torch: env-torch $(if $(filter cuda,$(SUITES)),env-cuda)
	$(TORCH)/python -m compileall -q grace_dl
	$(TORCH)/grace-dl compile

# No suite starts before every stack is whole, since several suites launch other stacks than their own.
test:
	@scripts/run_lanes.sh $(LANES) ready-torch env-legacy env-tensorflow env-mxnet
	@scripts/run_lanes.sh $(LANES) $(ALSO) $(SUITES:%=suite-%)

$(SUITES:%=suite-%): suite-%:
	$(call pytest,$*)

$(TESTS): test-%:
	$(call pytest,$(SUITES_$*))

$(STACKS:%=test-%): test-%: env-%
test-cuda: env-torch env-cuda
# Those that torch 2.9 to 2.14 pin, apart from the stack's own. Each lies in a folder that only this puts on the path.
test-tritons: .venv/torch/installed
	for version in 3.5.1 3.6.0 3.8.0; do \
	    folder=$(CURDIR)/.venv/tritons/$$version; \
	    test -d $$folder || $(TORCH)/python -m pip install --quiet --no-deps --target $$folder triton==$$version; \
	    PYTHONPATH=$$folder $(call pytest,cuda) --ignore tests/cuda/test_launched.py || exit; \
	done
test-across: env-torch env-tensorflow env-mxnet
# The methods there are compared with the same methods on today's stack.
test-legacy: env-torch

# `grace-dl build` rebuilds the stack's Horovod once MPI is installed.
test-mpi: .venv/torch/installed
	@command -v mpirun >/dev/null || { echo "This needs Open MPI. Run: ci/install_packages.sh mpi" >&2; exit 1; }
	HOROVOD_WITH_MPI=1 $(TORCH)/grace-dl build horovod
	for launcher in mpi mpirun; do GRACE_TEST_LAUNCHER=$$launcher $(call pytest,on_horovod) || exit; done

test-newest-torch:
	PYTHON="$(PYTHON)" ci/check_torch.sh $(OTHER_TORCHES)/newest newest $(PYTEST_FLAGS)
test-oldest-torch: .venv/legacy/installed
	PYTHON=$(CURDIR)/.venv/legacy/bin/python ci/check_torch.sh $(OTHER_TORCHES)/oldest oldest $(PYTEST_FLAGS)

test-upstreams: $(ENVS)
	$(TORCH)/python -m ci.upstream_tests $(UPSTREAM_FLAGS)

lint: .venv/torch/installed
	$(TORCH)/ruff check .
	$(TORCH)/mypy
	$(TORCH)/shellcheck .ci/run $(wildcard ci/*.sh docker/*.sh docker/apt-install docker/with-ssh scripts/*.sh)
