#!/usr/bin/env bash
# Usage, as root: cut_link.sh [PYTHON]
#
# Trains across two network namespaces that one virtual cable joins, and pulls the cable in mid-run.
# It passes if both processes then end by themselves, with a PeerError. It needs iproute2 and Open MPI.
set -euo pipefail

python=${1:-.venv/bin/python}
limit=${SHARDWISE_TIMEOUT:-20}
name=shardwise$$
subnet=192.0.2 # reserved for documentation, and unknown outside the two namespaces
work=$(mktemp -d)

clean_up() {
  for host in 1 2; do
    ip netns pids "$name-$host" 2>/dev/null | xargs -r kill -KILL || true
    ip netns delete "$name-$host" 2>/dev/null || true
  done
  rm -rf "$work"
}
trap clean_up EXIT

fail() {
  cat "$work/log"
  echo "cut_link: FAILED: $1"
  exit 1
}

# wait_for SECONDS COMMAND...
wait_for() {
  local end=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < end)) || return 1
    sleep 0.2
  done
}

for host in 1 2; do ip netns add "$name-$host"; done
ip link add cable netns "$name-1" type veth peer name cable netns "$name-2"
for host in 1 2; do
  ip -n "$name-$host" address add "$subnet.$host/24" dev cable
  for link in lo cable; do ip -n "$name-$host" link set "$link" up; done
done

# It stands in for ssh. The other host needs a name of its own, or MPI takes the two for one.
cat >"$work/agent" <<END
#!/bin/sh
shift
exec ip netns exec $name-2 unshare --uts sh -c "hostname second; \$*"
END
chmod +x "$work/agent"

cat >"$work/train.py" <<END
import itertools, os, pathlib
import numpy as np
import shardwise as sw
from shardwise._demo.gpt import GPT

pathlib.Path("$work", f"pid{sw.process_index()}").write_text(str(os.getpid()))
mesh, model, optimizer = sw.Mesh({"data": 2, "model": 2}), GPT(2, 2, 64, 101, 16), sw.optim.AdamW(3e-3)
params = model.random_params(mesh, seed=0)
state = optimizer.init(params)

@sw.jit(donate=(0, 1))
def step(params, state, tokens):
    loss, grads = sw.value_and_grad(model.loss)(params, tokens)
    return *optimizer.update(params, grads, state), loss

rng = np.random.default_rng(sw.process_index())
rows = ((rng.integers(101, size=(4, 1)) + np.arange(17)) % 101 for _ in itertools.count())
for number, tokens in enumerate(sw.prefetch(rows, mesh, ("data", None), local=True)):
    params, state, loss = step(params, state, tokens)
    if number % 20 == 0 and sw.process_index() == 0:
        print(f"step {number}: loss {loss.item():.3f}", flush=True)
END

SHARDWISE_TIMEOUT=$limit ip netns exec "$name-1" mpirun --allow-run-as-root --bind-to none \
  --host "$subnet.1,$subnet.2" -x SHARDWISE_TIMEOUT ${PYTHONPATH:+-x PYTHONPATH} \
  --mca plm_rsh_agent "$work/agent" --mca oob_tcp_if_include cable \
  --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include cable \
  "$python" "$work/train.py" >"$work/log" 2>&1 </dev/null &
disown

wait_for 120 grep -q "step 60:" "$work/log" || fail "the training did not get going"
ip -n "$name-2" link set cable down
cut=$SECONDS

has_ended() { ! grep -qs '^State:\s*[^Z[:space:]]' "/proc/$(cat "$work/pid$1")/status"; }
for process in 0 1; do
  wait_for $((limit + 30)) has_ended $process || fail "process $process outlived the time limit"
done
wait_for 5 grep -q "PeerError: .*py:[0-9].*process 1" "$work/log" || fail "no PeerError names process 1"
cat "$work/log"
echo "cut_link: passed. Both processes had ended $((SECONDS - cut)) s after the cut; the limit was $limit s."
