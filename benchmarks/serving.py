"""Times `shardwise serve` beside llama-server, `transformers serve` and our own `generate`."""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import openai
import torch
from huggingface_hub import snapshot_download

import shardwise
from benchmarks.large.peer import MODELS, LlamaCpp

_HOME = Path(__file__).parents[1] / "build" / "bench-large"
_CLIENTS, _PROMPT, _NEW, _LONG = 16, 200, 64, 4000
_BIN = Path(sys.executable).parent


@contextmanager
def _server(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=1200)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, f"{' '.join(command)} failed"
                with suppress(openai.APIError):
                    client.get(f"http://127.0.0.1:{port}/health", cast_to=object)
                    break
                time.sleep(0.5)
            yield client
        finally:
            process.kill()


def _streamed(client, model, extra, chat, new_tokens=_NEW):
    given = {"max_tokens": new_tokens, "temperature": 0, "stream_options": {"include_usage": True}}
    return client.chat.completions.create(model=model, messages=chat, stream=True, extra_body=extra, **given)


def _through(client, model, extra, chats):
    """Each client streams one chat. Returns the tokens written."""

    def ask(chat):
        return [chunk.usage for chunk in _streamed(client, model, extra, chat) if chunk.usage][-1].completion_tokens

    with ThreadPoolExecutor(len(chats)) as pool:
        return sum(pool.map(ask, chats))


def _longest_pause(client, short, long):
    """Returns the longest gap in a stream while a long prompt joins, and that prompt's time to its first token."""

    def join():
        started = time.perf_counter()
        client.chat.completions.create(model="ours", messages=long, max_tokens=1)
        return time.perf_counter() - started

    times, joining = [], None
    with ThreadPoolExecutor(1) as pool, _streamed(client, "ours", {"min_tokens": 2000}, short, 2000) as stream:
        for _ in stream:
            times.append(time.perf_counter())
            joining = joining or (len(times) == 8 and pool.submit(join))
            if joining and joining.done():
                break
    return max(later - earlier for earlier, later in pairwise(times[7:])), joining.result()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("text", type=Path, help="a long English text, from which the chats are cut")
    parser.add_argument("--model", default="smol360", choices=MODELS)
    parser.add_argument("--models", type=Path, default=_HOME / "models", help="keeps the GGUF file")
    parser.add_argument("--peers", nargs="*", default=["llama-server", "transformers"])
    parser.add_argument("--repeats", type=int, default=3)
    options, threads = parser.parse_args(), torch.get_num_threads()
    llama = LlamaCpp(_HOME / "llama.cpp", options.models, threads)
    file = llama.quantised(options.model, "Q8_0")
    lm = shardwise.load(file)
    ids, starts = lm.tokenizer.encode(options.text.read_text()[:300_000]), count(0, _PROMPT)

    def chat(tokens):
        """No two chats share more than their template's opening, which is about 30 tokens."""
        start = next(starts)
        return [{"role": "user", "content": lm.tokenizer.decode(ids[start : start + tokens - 30])}]

    def generate(chats):
        return sum(len(each.token_ids) for (each,) in lm.generate(chats, min_new_tokens=_NEW, max_new_tokens=_NEW))

    with ExitStack() as servers:
        ours = servers.enter_context(_server(_BIN / "shardwise", "serve", file, "--served-model-name", "ours"))
        contenders = {"shardwise serve": partial(_through, ours, "ours", {"min_tokens": _NEW}), "generate": generate}
        if "llama-server" in options.peers:
            slots = "--parallel", _CLIENTS, "--ctx-size", _CLIENTS * 512, "--threads", threads
            peer = servers.enter_context(_server(llama.program("llama-server"), "--model", file, *slots))
            contenders["llama-server"] = partial(_through, peer, "any", {"ignore_eos": True})
        if "transformers" in options.peers:
            folder = snapshot_download(MODELS[options.model], allow_patterns=["*.json", "*.txt", "model*.safetensors"])
            flags = "--continuous-batching", "--dtype", "float32", "--device", "cpu"
            peer = servers.enter_context(_server(_BIN / "transformers", "serve", folder, *flags))
            endless = {"generation_config": json.dumps({"eos_token_id": -1, "max_new_tokens": _NEW})}
            contenders["transformers serve"] = partial(_through, peer, folder, endless)
        rates = {name: [] for name in contenders}
        for size in [1] + [_CLIENTS] * options.repeats:  # the first turn only warms up
            chats = [chat(_PROMPT) for _ in range(size)]
            for name, work in contenders.items():
                time.sleep(0.5)  # until the last one's threads have stopped spinning
                started, written = time.perf_counter(), work(chats)
                assert written == _NEW * size, f"{name} wrote {written} tokens"
                rates[name].append(written / (time.perf_counter() - started))
        print("| | Tokens written a second (range) | The server's rate over this |\n|---|---|---|")
        for name, (_, *timed) in rates.items():
            rate, ratio = statistics.median(timed), statistics.median(rates["shardwise serve"][1:])
            print(f"| {name} | {rate:.1f} ({min(timed):.1f}-{max(timed):.1f}) | {ratio / rate:.2f} |", flush=True)
        pause, reading = _longest_pause(ours, chat(_PROMPT), chat(_LONG))
        print(f"\nA prompt of {_LONG:,} tokens took {reading:.1f} s, and paused a stream for at most {pause:.2f} s.")


if __name__ == "__main__":
    main()
