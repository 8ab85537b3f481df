#!/usr/bin/env bash
# Fine-tunes a small model, then runs one that is larger than its memory budget.
# The lighthouse logs are model-written fiction.
set -euo pipefail
examples=$(dirname "$0")
run=runs/demo

show() {
    printf '\n== %s\n' "$1"
    shift
    shardwise "$@"
}

show "Perplexity on a held-out page, before" \
    eval distilbert/distilgpt2 --text "$examples/lighthouse_test.txt"
show "Fine-tuning" \
    train --model distilbert/distilgpt2 --data "$examples/lighthouse_train.txt" --output-dir $run \
    --overwrite-output-dir --max-length 128 --batch-size 4 --max-steps 12 --learning-rate 2e-4 --save-steps 0
show "Perplexity on the same page, after" \
    eval $run --text "$examples/lighthouse_test.txt"
show "Beam search on pythia-410m in float32, inside 1 GiB (a 0.9 GB float16 file, streamed through the page cache)" \
    generate EleutherAI/pythia-410m "The keeper of the lighthouse" \
    --num-beams 4 --max-new-tokens 24 --no-repeat-ngram-size 3 --device cpu --max-memory cpu=1GiB
