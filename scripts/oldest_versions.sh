#!/usr/bin/env bash
# Runs the tests on the oldest supported torch and transformers. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv/oldest}
python3 -m venv "$venv"
"$venv/bin/pip" install --quiet "torch==2.11.*" "transformers==5.17.*" -e ".[dev]"
"$venv/bin/pytest" "$@"
