"""`shardwise serve`."""

from contextlib import nullcontext
from pathlib import Path

from shardwise.cli.announce import session_for
from shardwise.cli.starting import Command
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.signals import stop_requests
from shardwise.options.generation import GenerationOptions
from shardwise.options.serving import ServerOptions
from shardwise.serve.server import Server, bound


def run(group: Group, command: Command, options: ServerOptions, defaults: GenerationOptions) -> None:
    if group.size > 1:
        raise ShardwiseError("A server is one process, which uses every device. Start it without a launcher.")
    path = Path(command.model).expanduser()
    name = options.served_model_name or (path.absolute().name if path.exists() else command.model)
    with (
        nullcontext() if command.reporting.dry_run else bound(options) as listener,
        session_for(group, command) as session,
    ):
        server = Server(session, name, options, defaults)  # a dry run ends here, with the plan
        assert listener is not None
        with stop_requests() as stop:
            server.run(listener, stop)
