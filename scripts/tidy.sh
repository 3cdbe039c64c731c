#!/usr/bin/env bash
# Usage: tidy.sh SOURCE...
#
# Runs clang-tidy on C++ sources, several at a time, with the flags of the build.
set -euo pipefail
cd "$(dirname "$0")/.."

build=${BUILD:-build/package}
mkdir -p "$build/tidy"
# clang cannot read another compiler's precompiled headers.
sed -E 's/ -(Xclang -)?include(-pch)? (-Xclang )?[^ ]*cmake_pch[^ ]*//g; s/ -fpch-preprocess//' \
  "$build/compile_commands.json" >"$build/tidy/compile_commands.json"
# clang's own omp.h comes in a package that conflicts with that of any other version.
ln -sf "$("${CXX:-c++}" -print-file-name=include/omp.h)" "$build/tidy/"
tidy=$(command -v clang-tidy-22 || echo clang-tidy)
printf '%s\0' "$@" |
  xargs -0 -n 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-1}" "$tidy" -p "$build/tidy" --quiet \
    --extra-arg=-idirafter"$(realpath "$build/tidy")"
