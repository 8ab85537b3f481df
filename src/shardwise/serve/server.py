"""Runs the server. This thread steps the engine, as it loaded the model and gets the signals. Another speaks HTTP."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from socket import SOCK_STREAM

import uvicorn

from shardwise.api.session import Session
from shardwise.errors import ShardwiseError
from shardwise.options.generation import GenerationOptions
from shardwise.options.serving import ServerOptions
from shardwise.serve.routes import Routes
from shardwise.serve.served_model import ServedModel
from shardwise.serve.worker import Worker
from shardwise.sizes import MIB

logger = logging.getLogger(__name__)

_HTTP_BYTES = 64 * MIB
"""The plan leaves this much for the open requests' bodies and tokens, and for parsing one body."""
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never reuse one as it closes


@contextmanager
def bound(options: ServerOptions) -> Iterator[socket.socket]:
    """Takes the address before the model is read, so a busy port is refused at once, and early clients wait."""
    with ExitStack() as closing:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, 0, SOCK_STREAM)[0]
            listener = closing.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ShardwiseError(
                f"Port {options.port} of {options.host} cannot be used: {cause}.\nChange --port or --host."
            ) from error
        yield listener


class Server:
    def __init__(self, session: Session, name: str, options: ServerOptions, defaults: GenerationOptions) -> None:
        if name in session.spec.adapters:
            raise ShardwiseError(f"The model and an adapter are both named {name}. Give another --served-model-name.")
        engine = session.engine(options.max_length, session.settings(defaults), held=_HTTP_BYTES)
        assert engine.max_length is not None
        self._model = ServedModel(session, name, defaults, engine.max_length)
        self._worker = Worker(engine)
        self._gate = Routes(self._model, self._worker, options.key).gate
        config = uvicorn.Config(
            self._gate, lifespan="off", ws="none", log_config=None, timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket, stop: threading.Event) -> None:
        """Serves until `stop` is set, and then until the open requests are answered."""
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        names, longest = ", ".join(self._model.adapters), f"{self._model.max_length:,}"
        logger.info("Serving %s at %s, for requests of up to %s tokens.", names, address, longest)
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # each request has its one line from the gate
        http = threading.Thread(target=self._http.run, args=[[listener]], daemon=True)
        http.start()
        threading.Thread(target=self._close_port, args=[stop], daemon=True).start()  # a step can take minutes
        while http.is_alive():
            self._worker.work()
            if self._http.should_exit and not self._gate.visits:
                http.join(1)
                self._http.force_exit = True  # a stalled client would keep its connection open for ever

    def _close_port(self, stop: threading.Event) -> None:
        stop.wait()
        logger.info("Stopping once the open requests are answered. Ctrl-C stops at once.")
        self._http.should_exit = True
