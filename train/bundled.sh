#!/usr/bin/env bash
# Trains the bundled SmolLM2-135M-Instruct adapter. Each stage continues the one before with a new seed, so that
# none is lost; to improve the adapter, add a stage. Running this again resumes it.
set -euo pipefail
root=$(dirname "$0")/..
work=${1:?usage: train/bundled.sh WORK_FOLDER}

previous=()
stage() {
    local name=$1
    shift
    if [ ! -e "$work/$name/selfspec_config.json" ]; then
        selfspec train --model HuggingFaceTB/SmolLM2-135M-Instruct --output "$work/$name" "${previous[@]}" "$@"
    fi
    previous=(--init "$work/$name")
}

stage 1 --seed 0 --minutes 10

cp -r "${previous[1]}/." "$root/selfspec/adapter/bundled/SmolLM2-135M-Instruct"
