#!/usr/bin/env bash
# Usage: check_install.sh PYTHON REQUIREMENT [FLAGS OF THE DEMO]
#
# Installs a wheel, or a URL such as git+file://$PWD, into a clean virtual environment outside the
# checkout, and uses it there. torch, jax and Hugging Face's libraries are then borrowed from
# PYTHON's environment.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
tests=$root/tests/installed
lender=$(realpath --no-symlinks "$(command -v "$1")")
requirement=$2
if [[ -f $requirement ]]; then requirement=$(realpath "$requirement"); fi
shift 2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH
export JAX_PLATFORMS=cpu

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

"$lender" -m venv venv
venv/bin/python -m pip --disable-pip-version-check install --quiet "$requirement"
packages=$(packages_of venv/bin/python)

echo "== the demo"
venv/bin/shardwise demo "$@"

if [[ $requirement == *.whl ]]; then
  echo "== its own libraries"
  system='^\s*(linux-vdso|/.*/ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so)'
  needed=$(ldd "$packages"/shardwise/_core.*.so)
  if grep -vE "$system" <<<"$needed" | grep -vF "=> $packages/"; then
    echo "check_install: the wheel lacks those libraries" >&2
    exit 1
  fi
fi

echo "== a job of two processes"
mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 \
  --mca oob_tcp_if_include lo --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo \
  venv/bin/python "$tests/beside.py" shardwise

echo "== an outside CMake project"
cmake -S "$tests" -B project -DCMAKE_PREFIX_PATH="$packages/shardwise" >/dev/null
cmake --build project >/dev/null
project/mlp | tail -n 1

echo "== beside torch and jax"
packages_of "$lender" >"$packages/borrowed.pth"  # comes after the environment's own packages
for order in "shardwise torch jax" "shardwise jax torch" "torch shardwise jax" \
  "torch jax shardwise" "jax shardwise torch" "jax torch shardwise"; do
  venv/bin/python "$tests/beside.py" $order
done

echo "== the Trainer example, which downloads its model"
cp "$root"/examples/{finetune_trainer,finetuning}.py "$root/LICENSE" .
venv/bin/python finetune_trainer.py LICENSE --steps 3 --context 32 --out adapter
test -s adapter/adapter_model.safetensors
echo "check_install: all passed"
