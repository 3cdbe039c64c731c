# One build folder serves the package, the C++ tests and clang-tidy, so C++ is compiled once.
export BUILD ?= build/package
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell scripts/job_count.sh)
export CTEST_PARALLEL_LEVEL ?= $(CMAKE_BUILD_PARALLEL_LEVEL)
BIN := .venv/bin
CPP_FOLDERS := include src python/bindings tests/cpp tests/fuzz examples benchmarks

.PHONY: setup demo check test lint format bench gpu gpu-kit sanitize fuzz soak wheel check-wheel clean
.NOTPARALLEL:

setup:
	@scripts/setup.sh

# make demo TEXT=book.txt
demo: export DEMO_TEXT := $(value TEXT)
demo: setup
	@$(BIN)/shardwise demo $${DEMO_TEXT:+--text="$$DEMO_TEXT"} $(FLAGS)

# make check BASE=HEAD~3
check:
	@$${PYTHON:-python3} scripts/check.py $(if $(BASE),--base '$(BASE)') $(FLAGS)

# pytest's own order would leave the files of a few long tests for last, and one worker idle.
test:
	@scripts/setup.sh test
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	SHARDWISE_VERIFY=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(FLAGS)

# mypy uses one core, so it runs beside clang-tidy.
lint:
	@scripts/setup.sh lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cp $(BUILD)/python/_core.pyi python/shardwise/
	$(clang_format) --dry-run -Werror
	$(BIN)/mypy & scripts/tidy.sh $$(find $(CPP_FOLDERS) -name '*.cpp'); \
		tidied=$$?; wait $$! && exit $$tidied

format:
	@scripts/setup.sh lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(clang_format) -i

# make bench FLAGS=--help
bench:
	@scripts/setup.sh bench
	@$(BIN)/python benchmarks/run.py $(FLAGS)

# The PJRT backend's tests and benchmarks, on an NVIDIA GPU. make gpu FLAGS=--help
gpu:
	@nvidia-smi -L || { echo "make gpu: this machine has no NVIDIA GPU, or no driver" >&2; exit 1; }
	@scripts/setup.sh test bench gpu
	@$(BIN)/python gpu_kit/run.py $(FLAGS)

# The same, as a folder to take to a machine with a GPU. make gpu-kit KIT_PYTHON=python3.12
gpu-kit: setup
	$(build_unrepaired_wheel)
	$(BIN)/python gpu_kit/build.py $(BUILD)/wheel/*.whl $(BUILD)/libshardwise.so build/gpu-kit \
		dist/gpu-kit

sanitize:
	@scripts/system_packages.sh test sanitize
	$(call configure_sanitized,address,address$(comma)undefined)
	cmake --build build/address
	ctest --test-dir build/address --output-on-failure --no-tests=error
	$(call configure_sanitized,thread,thread)
	cmake --build build/thread
	ctest --test-dir build/thread --output-on-failure --no-tests=error

# make fuzz FLAGS="--seconds 60 --only npy"
fuzz:
	@scripts/system_packages.sh sanitize
	@scripts/setup.sh test
	$(call configure_sanitized,address,address$(comma)undefined)
	cmake --build build/address --target fuzzers
	$(BIN)/python tests/fuzz/run.py build/address/tests/fuzz $(FLAGS)

# make soak PROGRAMS=2000
soak: PROGRAMS ?= 100000
soak:
	@scripts/setup.sh test
	$(BIN)/python tests/python/soak_memory.py
	SHARDWISE_VERIFY=1 $(BIN)/python tests/python/soak_programs.py $(PROGRAMS)

wheel:
	@scripts/setup.sh wheel
	rm -f dist/shardwise-*.whl
	$(build_unrepaired_wheel)
	$(BIN)/python scripts/repair_wheel.py $(BUILD)/wheel/*.whl dist

check-wheel: wheel
	@scripts/setup.sh test
	scripts/check_install.sh $(BIN)/python dist/shardwise-*.whl

clean:
	rm -rf build dist .venv .*_cache .hypothesis python/shardwise/_core.*

build_unrepaired_wheel = rm -rf $(BUILD)/wheel && SKBUILD_BUILD_DIR=$(BUILD) $(BIN)/python -m pip \
	--disable-pip-version-check wheel --no-build-isolation --no-deps --wheel-dir $(BUILD)/wheel .

comma := ,
configure_sanitized = cmake -S . -B build/$(1) -G Ninja -DCMAKE_CXX_COMPILER=clang++ \
	-DSHARDWISE_TESTS=ON -DSHARDWISE_SANITIZE=$(2)

clang_format = find $(CPP_FOLDERS) \( -name '*.cpp' -o -name '*.h' \) -print0 \
	| xargs -0 -P $(CMAKE_BUILD_PARALLEL_LEVEL) -n 32 clang-format
