#!/usr/bin/env bash
# measure.sh BACKEND [SETTING FLAGS]: a card's errors against the CPU, its pooled RTF and its capacity.
# MODEL names the weights. Without it they are seeded ones of SIZE, written once to models/.
set -euo pipefail
cd "$(dirname "$0")/.."

backend=$1
shift
output=output/$backend
size=${SIZE:-full}
model=${MODEL:-models/seeded-$size}

omni_pipeline() { .venv/bin/python -m omni_pipeline "$@"; }

if [ -z "${MODEL:-}" ] && [ ! -e "$model/.whole" ]; then
    mkdir -p "$model"
    omni_pipeline synth "$model" --size "$size"
    touch "$model/.whole"
fi
mkdir -p "$output"
settings=(-m "$model" --backend "$backend" "$@")

printf '\n== Each module against the plain path on the CPU\n'
omni_pipeline verify "${settings[@]}" | tee "$output/verify.txt"
printf '\n== Pooled RTF, with a picture every second\n'
omni_pipeline duplex "${settings[@]}" --image docs/page.png --tail 8 -o "$output"
printf '\n== Conversations at once, with sound only\n'
omni_pipeline capacity "${settings[@]}" --json "$output/capacity.json"
printf '\n== Conversations at once, with pictures\n'
omni_pipeline capacity "${settings[@]}" --pictures --json "$output/capacity-pictures.json"
printf '\nThe figures are in %s.\n' "$output"
