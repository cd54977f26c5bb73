#!/usr/bin/env bash
# Trains a bundled adapter. Each stage continues the one before with a new seed, so that none is lost; to improve
# an adapter, add a stage. Running this again resumes it.
set -euo pipefail
here=$(dirname "$0")
usage="usage: train/bundled.sh 135M|360M WORK_FOLDER PROMPTS"  # docs/adapters.md names the sets of prompts
size=${1:?$usage} work=${2:?$usage} prompts=${3:?$usage}
model=SmolLM2-$size-Instruct

previous=()
stage() {
    local output=$work/$size-$1
    shift
    if [ ! -e "$output/selfspec_config.json" ]; then
        "$@" --model "HuggingFaceTB/$model" --output "$output" "${previous[@]}"
    fi
    previous=(--init "$output")
}
two_processes=(accelerate launch --config_file "$here/accelerate/cpus.yaml" "$here/train.py")

case $size in
135M)
    stage 1 selfspec train --seed 0 --recipe "$here/recipes/smollm2-135m.yaml"
    stage 2 "${two_processes[@]}" --seed 1 --tokens 930000 --recipe "$here/recipes/long.yaml"
    stage 3 "${two_processes[@]}" --seed 2 --tokens 930000 --recipe "$here/recipes/long.yaml"
    stage 4 "${two_processes[@]}" --seed 3 --tokens 917504 --recipe "$here/recipes/long.yaml"
    stage 5 selfspec train --seed 11 --recipe "$here/recipes/smollm2-135m-borrowing.yaml"
    stage 6 selfspec train --seed 12 --data "$prompts" --recipe "$here/recipes/finishing.yaml"
    ;;
360M)
    stage 1 "${two_processes[@]}" --seed 0 --minutes 32 --recipe "$here/recipes/smollm2-360m.yaml"
    stage 2 "${two_processes[@]}" --seed 1 --minutes 38 --recipe "$here/recipes/smollm2-360m.yaml"
    stage 3 "${two_processes[@]}" --seed 2 --tokens 1506000 --recipe "$here/recipes/smollm2-360m.yaml"
    stage 4 selfspec train --seed 11 --recipe "$here/recipes/smollm2-360m-borrowing.yaml"
    stage 5 selfspec train --seed 12 --tokens 327680 --data "$prompts" --recipe "$here/recipes/finishing.yaml"
    ;;
*)
    echo "$usage" >&2
    exit 2
    ;;
esac

cp -r "${previous[1]}/." "$here/../selfspec/adapter/bundled/$model"
