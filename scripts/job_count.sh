#!/usr/bin/env bash
# Prints how many compilers may run at once: one per core, if each can have 1.5 GiB of memory.
set -euo pipefail

jobs=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
available=$(awk '/^MemAvailable:/ { printf "%.0f", $2 * 1024 }' /proc/meminfo 2>/dev/null || true)
container_limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)

for bytes in "$available" "$container_limit"; do
  if [[ $bytes =~ ^[0-9]+$ ]]; then
    fit=$((bytes / (1536 << 20)))
    jobs=$((fit < jobs ? fit : jobs))
  fi
done
echo $((jobs > 1 ? jobs : 1))
