#!/usr/bin/env bash
# Usage: system_packages.sh [test] [lint] [sanitize]
#
# Installs what the build needs and the system lacks. Without apt, it lists that and fails.
set -euo pipefail

python=${PYTHON:-python3}
missing=()

has_command() { command -v "$1"; }
has_any_command() {
  for name in $1; do has_command "$name" && return; done
}
has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${CXX:-c++}" -E -x c++ -
}
has_clang_runtime() { compgen -G "$(clang++ -print-runtime-dir)/$1*"; }
has_python_module() { "$python" -c "import $1"; }
has_python_header() {
  test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/$1"
}

# need DEBIAN_PACKAGE KIND NAME: the package is missing unless has_KIND finds NAME.
need() { "has_$2" "$3" >/dev/null 2>&1 || missing+=("$1"); }

need g++ command "${CXX:-c++}"
need cmake command cmake
need ninja-build command ninja
need python3-venv python_module ensurepip
need python3-dev python_header Python.h
need libdnnl-dev header oneapi/dnnl/dnnl.h
need libhwy-dev header hwy/highway.h
need libhwloc-dev header hwloc.h
need libfmt-dev header fmt/core.h
need nlohmann-json3-dev header nlohmann/json.hpp
need libxxhash-dev header xxhash.h
need zlib1g-dev header zlib.h
need openmpi-bin command mpirun
need libopenmpi-dev command mpicc
if [[ " $* " =~ \ (test|lint)\  ]]; then
  need ccache command ccache
  need libgtest-dev header gtest/gtest.h
  need libgmock-dev header gmock/gmock.h
fi
if [[ " $* " == *" test "* ]]; then
  need chromium any_command "chromium chromium-browser google-chrome"
fi
if [[ " $* " == *" lint "* ]]; then
  need clang-format command clang-format
  # Version 22 skips system headers, on which earlier ones spend half their time.
  if { has_command clang-tidy-22 || apt-cache show clang-tidy-22; } >/dev/null 2>&1; then
    need clang-tidy-22 command clang-tidy-22
  else
    need clang-tidy command clang-tidy
  fi
fi
if [[ " $* " == *" sanitize "* ]]; then
  need clang command clang++
  need libclang-rt-dev clang_runtime libclang_rt.fuzzer
  CXX=clang++ need libomp-dev header omp.h
fi

((${#missing[@]})) || exit 0

if ! has_command apt-get >/dev/null; then
  echo "setup: install your system's versions of these Debian packages, then run make again:" >&2
  printf '  %s\n' "${missing[@]}" >&2
  echo "For libraries in a prefix of their own, set CPATH and CMAKE_PREFIX_PATH." >&2
  exit 1
fi

as_root=(env)
if (($(id -u) != 0)); then
  if ! has_command sudo >/dev/null; then
    echo "setup: as root, run: apt-get update && apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo env)
fi

echo "setup: installing system packages with apt-get: ${missing[*]}"
# One unreachable repository fails the update, though the packages may be in another.
"${as_root[@]}" apt-get update -qq || echo "setup: going on with the package lists at hand" >&2
"${as_root[@]}" DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
