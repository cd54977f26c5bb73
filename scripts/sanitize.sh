#!/usr/bin/env bash
# Runs the CPU kernel's tests under gcc's AddressSanitizer, in both vector widths. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# torch's own allocations need guard zones too, so the runtime comes first; it must find the C++ one at its start.
runtime="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
for lanes in 8 16; do
    CC="gcc -g -fsanitize=address -DLANES=$lanes" LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 \
        python -m pytest -p tests.sanitizing --capture=sys tests/backends/test_kernel.py tests/backends/test_odd_sizes.py \
        tests/backends/test_kernel_steps.py tests/backends/test_kernel_loras.py tests/backends/test_quantized.py \
        tests/backends/test_threads.py tests/training/test_products.py "$@"
done
