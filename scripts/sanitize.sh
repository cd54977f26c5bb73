#!/usr/bin/env bash
# Runs the CPU kernel's tests under gcc's AddressSanitizer, in two vector widths or in $LANES. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# torch's own allocations need guard zones too, so the runtime comes first; it must find the C++ one at its start.
runtime="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
# The last -O counts, and gcc takes many minutes to optimise checked vectors that are wider than the CPU's.
compiler=$(mktemp)
trap 'rm "$compiler"' EXIT
echo 'exec gcc -g -fsanitize=address "$@" -O0' >"$compiler"
for lanes in ${LANES:-8 16}; do
    CC="sh $compiler -DLANES=$lanes" LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 \
        python -m pytest -p tests.sanitizing --capture=sys -m "slow or not slow" tests/backends/cpu/test_training_matmuls.py \
        tests/backends/cpu/kernel/test_{kernel,threads}.py tests/backends/cpu/kernel/test_tracing.py \
        tests/backends/test_{odd_sizes,kernel_steps,kernel_loras,quantized,long_contexts,tails}.py tests/heads/test_published.py "$@"
done
