"""What a server refuses, and how it behaves towards clients that leave, stall or crowd it."""

import json
import logging
import signal
import socket
import threading
from contextlib import closing, contextmanager

import pytest

from shardwise.errors import ShardwiseError
from shardwise.options.serving import ServerOptions
from shardwise.serve import gate
from shardwise.serve.server import bound
from shardwise.serve.worker import Worker
from shardwise.tasks.generation.engine import Engine
from tests.serve.soak import FULL_BODIES, WRONG_VALUES, places, with_value
from tests.support.processes import started
from tests.support.serving import HELLO, NAME, Client, serving, until

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}
ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "min_tokens": 2000}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}


@pytest.mark.parametrize(
    ("path", "changes", "status", "named"),
    [
        (CHAT, {"model": "other"}, 404, NAME),
        (MESSAGES, {"model": None}, 400, "model is missing"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 3000}]}, 400, "prompt is too long"),
        (MESSAGES, {"system": "a " * 500_000}, 400, "prompt is too long"),
        (CHAT, {"temprature": 1}, 400, "Did you mean temperature"),
        (CHAT, {"temperature": -1}, 400, "temperature"),
        (CHAT, {"top_logprobs": 21}, 400, "top_logprobs"),
        (CHAT, {"n": 300}, 400, "256 completions"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "only text"),
        (CHAT, {"tool_choice": "required"}, 400, "tool"),
        (CHAT, {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
        (CHAT, {"tools": "tools.json"}, 400, "tools must be a list"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": "a.json"}}}, 400, "schema must"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema"),
        (CHAT, {"n": 2, "temperature": 0}, 400, "n cannot"),
        (CHAT, {"tools": [{"name": "auto"}], "tool_choice": {"function": {"name": "auto"}}}, 400, "Rename"),
        (MESSAGES, {"tools": [{"name": "none"}], "tool_choice": {"type": "tool", "name": "none"}}, 400, "Rename"),
        (CHAT, {"reasoning": {"enabled": False}}, 400, "reasoning.enabled"),
        (MESSAGES, {"thinking": {"type": "off"}}, 400, "thinking.type"),
        (TEXT, {"best_of": 3}, 400, "best_of"),
        (TEXT, {"suffix": "a"}, 400, "suffix"),
        (TEXT, {"prompt": [1, 999]}, 400, "999"),
        (TEXT, {"max_tokens": -1}, 400, "negative"),
        (RESPONSES, {"previous_response_id": "resp_1"}, 400, "previous_response_id"),
        (RESPONSES, {"truncation": "auto"}, 400, "truncation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "tools"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, 400, "context_management"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_the_protocols_form(server, path, changes, status, named):
    for stream in (False, True):
        found, reply = server.ask(path, GOOD[path] | changes | {"stream": stream})
        assert found == status and named in reply["error"]["message"]
        assert (reply.get("type") == "error") == (path == MESSAGES)


def test_a_value_of_any_wrong_kind_in_any_place_is_answered_or_refused(server):
    for path, body in FULL_BODIES.items():
        assert server.ask(path, body)[0] == 200
        for number, place in enumerate(places(body)):
            value = WRONG_VALUES[number % len(WRONG_VALUES)]  # `make soak` tries the others
            assert server.ask(path, with_value(body, place, value))[0] in (200, 400, 404), (path, place, value)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 5000, b'{"model": "\\ud800"}']
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    assert server.ask(CHAT, body)[0] == 400


def test_claude_codes_first_probe_is_answered(server):
    assert server.ask("/api/hello")[0] == 200


def test_an_unknown_path_says_which_there_are(server):
    status, reply = server.ask("/v1/embeddings", {})
    assert status == 404 and CHAT in reply["error"]["message"]


def test_a_web_page_cannot_use_the_server(server):
    here = f"localhost:{server.port}"
    assert server.ask(CHAT, GOOD[CHAT], host=here, origin=f"http://{here}")[0] == 200
    for origin in ("https://example.com", "null", "http://localhost:1"):
        assert server.ask(CHAT, GOOD[CHAT], host=here, origin=origin)[0] == 403
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com", "[", ""):
        assert server.ask("/v1/models", host=host, origin=f"http://{host}")[0] == 403


def test_with_a_key_only_health_is_open(folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_API_KEY", "sesame")
    with serving(folder, max_length=64) as server:
        assert server.ask("/health") == (200, {"status": "ok"})
        for wrong in ({}, {"authorization": "Bearer sesam"}, {"x_api_key": "sésame"}):
            assert [server.ask(*each, **wrong)[0] for each in (["/metrics"], ["/v1/models"], [TEXT, {}])] == [401] * 3
        assert server.openai.models.retrieve(NAME).max_model_len == 64
        assert server.ask(TEXT, GOOD[TEXT], x_api_key="sesame", host="another.name")[0] == 200
        reply = server.openai.completions.create(
            model=NAME, prompt="a" * 60, max_tokens=99, extra_body={"min_tokens": 4}
        )
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")
        assert (
            server.ask(TEXT, {"prompt": "a" * 64}, x_api_key="sesame")[1]["error"]["code"] == "context_length_exceeded"
        )


def test_another_address_needs_a_key_and_a_busy_port_is_refused_before_the_model_is_read(command, server):
    status, _, errors = command("serve", "./missing", "--host", "0.0.0.0")
    assert status == 2 and "needs a key" in errors
    status, _, errors = command("serve", "./missing", "--port", server.port)
    assert status == 2 and "Change --port" in errors


def test_a_large_body_is_refused_before_it_is_sent(server):
    with closing(server.open(CHAT, b"", content_length=str(1 << 30))) as connection:
        assert connection.getresponse().status == 413
    assert server.ask(CHAT, iter([b" " * gate.LARGEST_BODY, b"{}"]))[0] == 413
    assert server.ask(CHAT, b"[" + b"[]," * 200_000 + b"0]")[0] == 413


@contextmanager
def engine_held(monkeypatch):
    """The engine stands still inside this, as it does in a slow pass."""
    free, held, work = threading.Event(), threading.Event(), Worker.work
    monkeypatch.setattr(Worker, "work", lambda self: (held.set(), free.wait(), work(self)))
    held.wait()
    try:
        yield
    finally:
        free.set()


def test_a_full_queue_is_refused_at_once_and_silence_is_filled_with_real_events(folder, monkeypatch):
    monkeypatch.setattr(gate, "MOST_COMPLETIONS", len(GOOD))
    monkeypatch.setattr("shardwise.serve.server.HEARTBEAT_SECONDS", 0.01)
    with serving(folder) as server:
        with engine_held(monkeypatch):
            waiting = {path: server.open(path, body | {"stream": True}).getresponse() for path, body in GOOD.items()}
            for path, response in waiting.items():
                lines = [response.readline() for _ in range(12)]
                assert sum(line.startswith(b"data: {") and b"ping" not in line for line in lines) >= 4
                assert server.ask(path, GOOD[path])[0] == 429
            assert server.ask("/health")[0] == 200
        endings = [response.read() for response in waiting.values()]
    assert all(map(bytes.__contains__, endings, [b"[DONE]", b"[DONE]", b"response.incomplete", b"message_stop"]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(server, stream, monkeypatch):
    aborted, abort = [], Engine.abort
    monkeypatch.setattr(Engine, "abort", lambda self, request: (abort(self, request), aborted.append(request)))
    with closing(server.open(TEXT, ENDLESS | {"stream": stream})):
        until(lambda: server.metric("requests_running") == 1)
    until(lambda: aborted)
    assert server.metric("requests_running") == server.metric("cache_use_ratio") == 0


def test_a_client_that_stalls_in_its_body_is_dropped(folder, monkeypatch):
    monkeypatch.setattr(gate, "STALL_SECONDS", 0.05)
    with serving(folder) as server, closing(server.open(CHAT, b"{", content_length="99")) as connection:
        assert connection.getresponse().status == 408


def test_a_failed_step_ends_its_requests_in_their_own_form_and_the_next_is_answered(server, monkeypatch, caplog):
    step, steps = Engine.step, iter([False, True] * len(GOOD))

    def failing(self):
        if self.unfinished and next(steps, False):
            raise OSError("The disk is gone")
        return step(self)

    monkeypatch.setattr(Engine, "step", failing)
    last = [server.ask(path, body | {"stream": True})[1].splitlines()[-2] for path, body in GOOD.items()]
    events = [json.loads(line.removeprefix("data: ")) for line in last]
    assert [each.get("type") or each["error"]["type"] for each in events] == [
        *["server_error"] * 2,
        "response.failed",
        "error",
    ]
    assert "The disk is gone" in caplog.text and server.ask(CHAT, GOOD[CHAT])[0] == 200


def test_a_request_that_the_engine_fails_to_take_does_not_end_the_server(folder, monkeypatch):
    with serving(folder) as server:
        with monkeypatch.context() as patched:
            patched.setattr(Engine, "add", lambda *_: 1 / 0)
            assert server.ask(CHAT, GOOD[CHAT])[0] == 500
        assert server.ask(CHAT, GOOD[CHAT])[0] == 200


def test_a_port_is_held_while_its_model_is_read():
    with bound(ServerOptions(port=0)) as first, pytest.raises(ShardwiseError, match="Change --port"):
        bound(ServerOptions(port=first.getsockname()[1]))


def test_each_request_has_one_line_in_the_log_without_its_text_and_is_counted(server, caplog):
    name = 'requests_total{path="/v1/completions",status="200"}'
    with caplog.at_level(logging.INFO, "shardwise"):
        before = server.metric(name)
        server.ask(TEXT, {"prompt": "A secret", "max_tokens": 2})
        server.ask("/secret?secret")
        server.ask(CHAT, GOOD[CHAT] | {"tools": [{"type": "a\nb"}, {"name": "f"}]})
        assert server.metric(name) == before + 1
    (line,) = [line for line in caplog.messages if TEXT in line]
    assert "200" in line and "8 tokens in" in line and "2 out" in line and "secret" not in caplog.text
    assert "of the type 'a\\nb'." in caplog.text


def test_sigterm_lets_a_request_finish(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.port)) == 0

    with started("serve", folder, "--port", client.port) as running:
        until(is_up)
        body = {"model": folder.name, "prompt": "Hi", "max_tokens": 300, "min_tokens": 300, "stream": True}
        response = client.open(TEXT, body).getresponse()
        running.send_signal(signal.SIGTERM)
        assert response.read().endswith(b"data: [DONE]\n\n")
        finished = running.wait()
    assert finished.status == 0 and "300 out" in finished.errors and "Peak memory" in finished.errors


def test_connections_send_each_token_at_once():
    with bound(ServerOptions(port=0)) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
