"""Says what an adapter was merged into, and measures what that did to the loss."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.api.opening import Opened
from shardwise.api.session import Session
from shardwise.errors import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.machine.group import Group
from shardwise.model.quantise import format_in
from shardwise.model.spec import ModelSpec, from_folder
from shardwise.options.model import ModelOptions
from shardwise.planning.site import Site
from shardwise.runtime.examples import Example

logger = logging.getLogger(__name__)


def report_merge(
    adapted: Opened, into: str, folder: Path, examples: Sequence[Example], where: str, options: ModelOptions
) -> None:
    """`adapted` is the quantised base with its adapter, and `folder` holds the merged model."""
    logger.warning("The adapter is merged into %s.", into)
    gc.collect()
    # Each model runs once, so both are streamed from disk, which leaves room for what the caller still holds.
    site = Site.of(adapted.spec, replace(options, device_map=None), Group())
    streamed = replace(options, device=site.survey().compute[0], device_map={"": "disk"})

    def loss(spec: ModelSpec) -> float:
        session = Session(replace(adapted, spec=spec), streamed)
        targets = sum(example.targets(session.root.structure.is_encoder_decoder) for example in examples)
        return -sum(score.logprob for _, score in session.score(examples)) / targets

    try:
        apart = loss(adapted.spec)
        together = loss(from_folder(ModelFolder(str(folder)), options.trust_remote_code))
    except ShardwiseError as error:  # the merged model is written, whatever this finds
        logger.warning("Its loss cannot be compared with the unmerged one's. %s", error)
        return
    logger.warning(
        "On %s the merged model's loss is %.4f, and that of the %s base with its adapter %.4f: %+.4f apart.",
        *(where, together, format_in(adapted.spec), apart, together - apart),
    )
