#!/usr/bin/env bash
# Follows docs/guide.md from a GGUF file to a tuned, scored and served model, and then runs one that is larger than its
# memory budget. The logbook's entries are model-written fiction.
set -euo pipefail
examples=$(dirname "$0")
out=runs/demo
port=${PORT:-8000}
budget=(--device cpu --max-memory cpu=1GiB)

show() {
    printf '\n== %s\n' "$1"
    shift
    shardwise "$@" "${budget[@]}"
}

rm -f $out/{base,adapter}.gguf
show "A quantised GGUF file, such as you might download" \
    export HuggingFaceTB/SmolLM2-135M-Instruct $out/base.gguf --gguf-type q8_0
show "Tuning it to file a logbook's entries under four headings" \
    train --model $out/base.gguf --data "$examples/logbook_train.jsonl" --output-dir $out/tuned --overwrite-output-dir \
    --lora-rank 8 --learning-rate 2e-3 --batch-size 4 --num-train-epochs 3
show "Scoring both on entries that training never saw" \
    eval $out/tuned --data "$examples/logbook_test.jsonl" --metric exact_match --compare $out/base.gguf --max-new-tokens 8
show "The adapter alone, for llama-server --model $out/base.gguf --lora $out/adapter.gguf" \
    export $out/tuned $out/adapter.gguf --no-merge

printf '\n== Serving it, and filing "Fog at dawn."\n'
shardwise serve $out/tuned --port "$port" "${budget[@]}" &
server=$!
trap 'kill $server 2>/dev/null' EXIT
until (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
    kill -0 $server
    sleep 1
done
python - "http://127.0.0.1:$port/v1/chat/completions" <<'END'
import json, sys
from urllib.request import ProxyHandler, Request, build_opener

body = {"model": "tuned", "messages": [{"role": "user", "content": "File this entry: Fog at dawn."}]}
request = Request(sys.argv[1], json.dumps(body).encode(), {"Content-Type": "application/json"})
print(json.load(build_opener(ProxyHandler({})).open(request))["choices"][0]["message"]["content"])
END
trap - EXIT
kill $server
wait $server || true

show "Beam search on pythia-410m in float32, inside 1 GiB (a 0.9 GB float16 file, streamed through the page cache)" \
    generate EleutherAI/pythia-410m "The keeper of the lighthouse" --num-beams 4 --max-new-tokens 24 --no-repeat-ngram-size 3
