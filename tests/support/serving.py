"""Runs a real server on the loopback address, in a thread of this process, with the clients that people use."""

import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib.resources import files

import anthropic
import openai

from shardwise.api.opening import model_options, open_model
from shardwise.api.session import Session
from shardwise.machine.process import process_settings
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions
from shardwise.options.serving import ServerOptions
from shardwise.serve.server import Server, bound
from tests.support import models

NAME = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]


def chat_model(folder, template="qwen2_5", family="llama"):
    """Saves a tiny model with one of TRL's templates, in which the end token closes a turn."""
    models.save(models.build(family, num_hidden_layers=2, max_position_embeddings=2048), folder)
    source = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(source.replace("<|im_end|>", "<|endoftext|>"))
    return folder


@dataclass
class Client:
    port: int
    key: str = "none"

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=self.key, max_retries=0)

    @property
    def anthropic(self):
        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key=self.key, max_retries=0)

    def open(self, path, body=None, **headers):
        """Sends a request, and returns its connection without waiting for the reply."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps({"model": NAME} | body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.open(path, body, **headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type") else text

    def metric(self, name):
        lines = self.ask("/metrics", authorization=f"Bearer {self.key}")[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"shardwise_{name} ")), 0)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(folder, defaults=None, loading=None, **given):
    options, ready, stop = ServerOptions(port=0, **given), threading.Event(), threading.Event()

    def run():
        try:
            with process_settings():
                settings, _ = model_options(loading or {}, LoadOptions)
                session = Session(open_model(folder, settings), settings)
                server = Server(session, NAME, options, GenerationOptions(**defaults or {}))
                ready.set()
                server.run(listener, stop)
        finally:
            ready.set()

    with bound(options) as listener:
        client, thread = Client(listener.getsockname()[1], options.key or "none"), threading.Thread(target=run)
        thread.start()
        ready.wait()
        try:
            yield client
        finally:
            stop.set()
            thread.join()
