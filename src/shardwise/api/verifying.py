"""`verify`: the chosen layout beside a plain run of the same model, one after the other."""

import gc
import logging
from collections.abc import Callable, Sequence

import torch

from shardwise import hardware
from shardwise.api.opening import Opened
from shardwise.api.session import Session
from shardwise.data.tokens import encode_prompt
from shardwise.errors import ShardwiseError
from shardwise.evaluation.comparison import SAMPLE_TEXT, Check, Observation, compare, watch_blocks
from shardwise.layouts.plain import plain_model
from shardwise.model.anatomy import Anatomy
from shardwise.model.examples import Example
from shardwise.model.internals import Model
from shardwise.options.base import parse
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workload import Generating
from shardwise.sizes import MIB, format_size

logger = logging.getLogger(__name__)

_TOKENS = 12
_SEARCH = {"num_beams": 2, "num_return_sequences": 2, "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_WORKING_ROOM = 48 * MIB


def verify(opened: Opened, options: ModelOptions, on_plan: Callable[[Plan], None]) -> list[Check]:
    ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[:_TOKENS]
    session = Session(opened, options, on_plan)
    found = _in_layout(session, ids)
    anatomy, dtype, budget = session.root.anatomy, session.dtype, session.plan.budgets[hardware.HOST]
    del session
    gc.collect()
    hardware.tune_allocator(frugal=True)
    expected = _plain(plain_model(opened.blueprint, whole=_fits_whole(anatomy, budget)), anatomy, ids)
    return compare(found, expected, _TOLERANCES[dtype], exact_beams=dtype == torch.float32)


def _fits_whole(anatomy: Anatomy, budget: int) -> bool:
    floor = hardware.resident_memory() + _WORKING_ROOM
    largest = 4 * max(sum(weight.count for weight in unit.weights) for unit in anatomy.units)
    if floor + largest > budget:
        raise ShardwiseError(
            f"The plain run needs {format_size(floor + largest)} on cpu for one block, and the budget is "
            f"{format_size(budget)}.\n"
            f"Raise it with --max-memory cpu={(floor + largest) // MIB + 32}MiB."
        )
    whole = floor + 4 * anatomy.parameters <= budget
    logger.info("Comparing with transformers on the CPU in float32%s.", "" if whole else ", block by block")
    return whole


def _in_layout(session: Session, ids: Sequence[int]) -> Observation:
    anatomy = session.root.anatomy
    _, beams = next(session.complete([ids], parse(GenerationOptions, _SEARCH)))
    # What backward keeps, for every block, is less than this much cache.
    runner = session.runner(Generating(len(ids), new_tokens=16 * len(ids)))
    _, decoding = next(runner.decodings([len(ids)], [1], 1))
    logits = decoding.start([ids], _decoder_start(session.blueprint.generation_config, anatomy))
    del decoding
    blocks = [unit.name for unit in anatomy.blocks]
    outputs, gradients = watch_blocks(session.root.model, blocks, lambda: runner.score([Example(ids, ids)]).loss)
    return Observation(
        outputs, gradients, logits, [each.token_ids for each in beams], torch.tensor([each.score for each in beams])
    )


def _decoder_start(generation_config: Model, anatomy: Anatomy) -> int | None:
    return generation_config.decoder_start_token_id if anatomy.is_encoder_decoder else None


def _plain(model: Model, anatomy: Anatomy, ids: Sequence[int]) -> Observation:
    row, start = torch.tensor([ids]), _decoder_start(model.generation_config, anatomy)

    def loss() -> torch.Tensor:
        if start is None:
            logits, labels = model(row[:, :-1], use_cache=False).logits, row[0, 1:]
        else:
            logits, labels = model(row, labels=row, use_cache=False).logits, row[0]
        return torch.nn.functional.cross_entropy(logits[0], labels, reduction="sum")

    outputs, gradients = watch_blocks(model, [unit.name for unit in anatomy.blocks], loss)
    with torch.no_grad():
        logits = model(row, **({} if start is None else {"decoder_input_ids": torch.tensor([[start]])})).logits[:, -1]
        beams = model.generate(
            row, attention_mask=torch.ones_like(row), return_dict_in_generate=True, output_scores=True, **_SEARCH
        )
    tokens = beams.sequences[:, len(ids) if start is None else 1 :].tolist()
    return Observation(outputs, gradients, logits, tokens, beams.sequences_scores)
