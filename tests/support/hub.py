"""A stand-in for the Hugging Face hub on the loopback address, which can be told to fail."""

import hashlib
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from transformers.utils import hub as transformers_hub

from shardwise.formats import hub as repositories
from tests.support import patches

NAME = "some/model"
CUT = "cut"
"""In place of a status: the connection closes after the headers of a download."""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.failures = {}
        """By the end of a path, or "" for all: an iterator of the statuses that the next requests get."""
        self.sent = Counter()
        self.on_download = lambda filename: None

    def push(self, folder):
        """Makes this folder the head of `NAME`, and returns its commit."""
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub, path = self.server, unquote(urlsplit(self.path).path)
        commit = next((each for each in hub.commits if each in path), max(hub.commits))
        folder = hub.commits[commit]
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
        failure = next((next(statuses, None) for end, statuses in hub.failures.items() if path.endswith(end)), None)
        if failure not in (None, CUT):
            return self._send(failure, {"X-Error-Code": "GatedRepo"} if failure == 403 else {})
        if path.startswith("/api/"):
            inside = path.partition(f"/tree/{commit}/")[2]
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _digest(file)}
                for name, file in files.items()
                if name.startswith(inside)
            ]
            is_tree = "/tree/" in path or "/paths-info/" in path
            return self._send(200, {}, json.dumps(tree if is_tree else {"id": NAME, "sha": commit}).encode())
        name, headers = path.partition("/resolve/")[2].partition("/")[2], {"X-Repo-Commit": commit}
        if name not in files:
            return self._send(404, headers | {"X-Error-Code": "EntryNotFound"})
        body, span = files[name].read_bytes(), self.headers.get("Range")
        if span:
            first, last = span.removeprefix("bytes=").split("-")
            body = body[int(first) : int(last) + 1 if last else None]
        if self.command == "GET":
            hub.on_download(name)
            hub.sent[name] += len(body)
        return self._send(206 if span else 200, headers | {"ETag": _digest(files[name])}, body, cut=failure == CUT)

    do_HEAD = do_POST = do_GET

    def _send(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD" and not cut:
            self.wfile.write(body)


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def mock_hub(cache, monkeypatch):
    """Points the libraries at a new hub and an empty cache. Nothing waits between its tries."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        with patches.optional():
            for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
                monkeypatch.setattr(constants, name, value)
            for api in (huggingface_hub.hf_api.api, *[transformers_hub.hf_api()] * hasattr(transformers_hub, "hf_api")):
                monkeypatch.setattr(api, "endpoint", endpoint)
            for module in (repositories, file_download, _http):
                monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
