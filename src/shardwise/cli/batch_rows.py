"""Reads and answers the rows of OpenAI's batch form, through the server's protocols."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.api.session import Session
from shardwise.data.prompt_files import PromptRow
from shardwise.errors import ShardwiseError
from shardwise.serve.protocols.base import Answer, Protocol, encoded, new_id
from shardwise.serve.protocols.completions import ChatCompletions, TextCompletions
from shardwise.serve.protocols.responses import Responses
from shardwise.tasks.generation.completions import Completion

_PROTOCOLS = {each.path: each for each in (ChatCompletions, TextCompletions, Responses)}


def _protocol(batch: Mapping[str, Any], session: Session) -> Protocol:
    if (kind := _PROTOCOLS.get(str(batch.get("url", ChatCompletions.path)))) is None:
        raise ShardwiseError(f"its url must be one of {', '.join(_PROTOCOLS)}")
    protocol = kind(batch["body"], session.tokenizer)
    if protocol.call.streamed or protocol.call.prompt_logprobs or len(protocol.call.prompts) != 1:
        raise ShardwiseError("it must have one prompt, and neither stream nor echo with logprobs")
    return protocol


def translated(row: PromptRow, session: Session) -> PromptRow:
    """Gives the row its body's prompt and settings. With adapters, its `model` must be one of those or the base."""
    if row.batch is None:
        return row
    try:
        call = _protocol(row.batch, session).call
    except ShardwiseError as error:
        return replace(row, error=str(error).removesuffix("."))
    settings, spec = {"continue_final_message": False} | call.options, session.spec
    if call.model in spec.adapters or (spec.adapters and call.model not in (spec.name, Path(spec.name).name)):
        settings["adapter"] = call.model
    return PromptRow(call.prompts[0], settings=settings | ({"system": None} if "prompt" in row.batch["body"] else {}))


def batch_line(batch: Mapping[str, Any], answer: list[Completion] | Exception, session: Session) -> str:
    line = {"id": new_id("batch_req_"), "custom_id": batch["custom_id"], "response": None, "error": None}
    if isinstance(answer, Exception):
        line["error"] = {"code": "invalid_request", "message": str(answer)}
    else:
        protocol = _protocol(batch, session)
        echoed: Any = protocol.call.prompts[0]  # it is read only if it is token ids
        body = protocol.whole([Answer(echoed, answer)])
        line["response"] = {"status_code": 200, "request_id": new_id("req_"), "body": body}
    return encoded(line).decode()
