#!/usr/bin/env bash
# Runs all the tests on the oldest version of each library that pyproject.toml admits. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv/oldest}
python3 -m venv "$venv"
bounds=$(sed -nE '/^dependencies/,/^]/ s/^ *"([a-z_]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
"$venv/bin/pip" install --quiet $bounds -e ".[dev]"
"$venv/bin/pytest" -m "slow or not slow" "$@"
