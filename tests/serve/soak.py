"""Loads a real server with good, malformed, dropped and stalled requests, and checks every answer and the budget."""

import argparse
import copy
import json
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import shardwise
from tests.support.processes import COMMAND
from tests.support.serving import NAME, Client, chat_model, until

_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
_SCHEMA |= {"additionalProperties": False}
_TOOL = {"name": "f", "description": "d"}
_CALL = {"name": "f", "arguments": '{"city": "Oslo"}'}
_SEARCH = {"model": NAME, "stream": False, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1}
_PENALTIES = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"5": 1}, "stop": ["x"]}
FULL_BODIES = {
    "/v1/chat/completions": _SEARCH | _PENALTIES | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "reasoning": "b", "tool_calls": [{"id": "1", "type": "function", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"a": 1},
        "stream_options": {"include_usage": True},
        "max_tokens": 1, "n": 2, "logprobs": True, "top_logprobs": 2,
    },
    "/v1/completions": _SEARCH | {
        "prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "max_tokens": 1, "min_tokens": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    },
    "/v1/responses": _SEARCH | {
        "instructions": "a",
        "input": [
            {"role": "developer", "content": "b"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "c"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "d"}]},
            {"type": "function_call", "call_id": "1", **_CALL},
            {"type": "function_call_output", "call_id": "1", "output": "e"},
        ],
        "tools": [{"type": "function", **_TOOL, "parameters": _SCHEMA}],
        "text": {"format": {"type": "text"}}, "reasoning": {"effort": "low"}, "include": ["a"], "max_output_tokens": 1,
    },
    "/v1/messages": _SEARCH | {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": "b"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "c"}]},
        ],
        "tools": [_TOOL | {"input_schema": _SCHEMA}], "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "adaptive"}, "stop_sequences": ["x"], "max_tokens": 1,
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    },
}  # fmt: skip
"""These use most fields of each protocol."""
WRONG_VALUES = ["", -1, [[]], {"a": None}, "x", 1e308, [None], {}, True, 10**30, [], 0.5]
_LIMITS = "max_tokens", "max_output_tokens"


def places(value, path=()):
    """Yields the path to each value inside a body."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def with_value(body, place, value):
    inner = changed = copy.deepcopy(body)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = 1 if place[-1] in _LIMITS and value == 10**30 else value  # that one would only take long
    return changed


def _questions(folder):
    """Returns chats with their settings, and what `generate` answers to each alone."""
    rng, found = random.Random(0), []
    kinds = [{}, {"temperature": 0.8, "seed": 7}, {"frequency_penalty": 1.0}, {"json_schema": _SCHEMA}]
    with shardwise.load(folder) as lm:
        for number in range(48):
            words = "The tide turns at noon. " * rng.choice([0, 3, 20, 50]) + f"Tell me about the number {number}."
            chat, settings = [{"role": "user", "content": words}], kinds[number % 4]
            tokens = rng.choice([4, 24, 48])
            found.append((chat, settings, tokens, lm.generate([chat], max_new_tokens=tokens, **settings)[0][0].text))
    return found


def _body(rng, question):
    chat, settings, tokens, _ = question
    settings, stream = dict(settings), rng.random() < 0.5
    form = {"type": "json_schema", "schema": settings.pop("json_schema")} if "json_schema" in settings else None
    bodies = {
        "/v1/chat/completions": {"messages": chat, "max_tokens": tokens, "response_format": form},
        "/v1/responses": {"input": chat, "max_output_tokens": tokens, "text": {"format": form}},
        "/v1/messages": {"messages": chat, "max_tokens": tokens, "output_config": {"format": form}},
    }
    path = rng.choice(list(bodies))
    return path, bodies[path] | settings | {"stream": stream}


def _text(path, reply):
    if isinstance(reply, dict):
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"]
        return "".join(part["text"] for part in (reply["output"][0] if "output" in reply else reply)["content"])
    events = [json.loads(line[6:]) for line in reply.split("\n") if line.startswith("data: {")]
    if "chat" in path:
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    deltas = (event.get("delta", "") for event in events)
    return "".join(delta if isinstance(delta, str) else delta.get("text", "") for delta in deltas)


def _visit(client, rng, question):
    """Makes one request of a random kind, and returns what came of it."""
    path, body = _body(rng, question)
    kind = rng.choices(["good", "dropped", "stalled", "malformed", "garbage", "huge"], [60, 15, 1, 18, 4, 2])[0]
    if kind == "good":
        status, reply = client.ask(path, body)
        return kind, status if status != 200 or _text(path, reply) == question[-1] else "WRONG ANSWER"
    if kind in ("dropped", "stalled"):
        unsent = {"content_length": "99999"} if rng.random() < 0.3 else {}
        with closing(client.open(path, body, **unsent)):
            time.sleep(rng.random() * (0.1 if kind == "dropped" else 90))
        return kind, "left"
    if kind == "malformed":
        path, body = rng.choice(list(FULL_BODIES.items()))
        return kind, client.ask(path, with_value(body, rng.choice(list(places(body))), rng.choice(WRONG_VALUES)))[0]
    if kind == "garbage":
        with socket.create_connection(("127.0.0.1", client.port), 120) as raw:
            raw.sendall(rng.randbytes(200) + b"\r\n\r\n")
            return kind, int(raw.recv(12)[9:])
    return kind, client.ask("/v1/completions", {"prompt": "word " * rng.choice([400_000, 900_000])})[0]


def _load(client, seed, questions, ending, pause):
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < ending:
        try:
            outcomes[_visit(client, rng, rng.choice(questions))] += 1
        except Exception as error:
            outcomes["FAILED", repr(error)] += 1
        time.sleep(rng.expovariate(1 / pause))
    return outcomes


def main():
    parser = argparse.ArgumentParser("python -m tests.serve.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--pause", type=float, default=1, help="the mean seconds between a client's requests")
    parser.add_argument("--model", help="a chat model, in place of a tiny random one")
    parser.add_argument("--budget", type=int, default=700, help="in MiB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as errors:
        model = options.model or chat_model(Path(scratch, "model"))
        questions = _questions(model)
        flags = "--port", "0", "--served-model-name", NAME, "--max-memory", f"cpu={options.budget}MiB"
        with subprocess.Popen([*COMMAND, "serve", model, *flags], stderr=errors) as server:
            try:
                until(lambda: server.poll() is not None or "Serving" in log.read_text())
                assert server.poll() is None, log.read_text()
                client = Client(int(re.search(r":(\d+)/v1", log.read_text())[1]))
                work = questions, time.monotonic() + 60 * options.minutes, options.pause
                with ThreadPoolExecutor(options.clients) as pool:
                    outcomes = sum(pool.map(lambda seed: _load(client, seed, *work), range(options.clients)), Counter())
                until(lambda: client.metric("requests_running") == client.metric("cache_use_ratio") == 0)
                peak = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
                server.send_signal(signal.SIGTERM)
                status = server.wait(120)
            finally:
                server.kill()
        crashes = re.findall(r"^Traceback.*?^\w[^\n]*", log.read_text(), re.MULTILINE | re.DOTALL)
    for (kind, outcome), count in sorted(outcomes.items(), key=str):
        print(f"{count:7,} {kind}: {outcome}")
    print(*crashes[:3], f"Peak: {peak} MiB of {options.budget}. Tracebacks: {len(crashes)}. Exit: {status}.", sep="\n")
    allowed = {"good": (200,)}
    expected = all(outcome in allowed.get(kind, ("left", 200, 400, 404, 413, 429)) for kind, outcome in outcomes)
    return 0 if expected and peak <= options.budget and not crashes and not status else 1


if __name__ == "__main__":
    sys.exit(main())
