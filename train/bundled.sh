#!/usr/bin/env bash
# Trains the bundled SmolLM2-135M-Instruct adapter. Each stage continues the one before with a new seed, so that
# none is lost; to improve the adapter, add a stage. Running this again resumes it.
set -euo pipefail
here=$(dirname "$0")
work=${1:?usage: train/bundled.sh WORK_FOLDER}

previous=()
stage() {
    local name=$1
    shift
    if [ ! -e "$work/$name/selfspec_config.json" ]; then
        "$@" --model HuggingFaceTB/SmolLM2-135M-Instruct --output "$work/$name" "${previous[@]}"
    fi
    previous=(--init "$work/$name")
}
two_processes=(accelerate launch --config_file "$here/accelerate/cpus.yaml" "$here/train.py")

stage 1 selfspec train --seed 0 --minutes 10
stage 2 "${two_processes[@]}" --seed 1 --tokens 930000 --recipe "$here/recipes/long.yaml"

cp -r "${previous[1]}/." "$here/../selfspec/adapter/bundled/SmolLM2-135M-Instruct"
