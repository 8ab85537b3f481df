"""Opens a model's config, tokenizer and tensor sources for planning, without reading a weight."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.formats.bitsandbytes.source import bitsandbytes
from shardwise.formats.folder import ModelFolder
from shardwise.formats.gguf.location import GgufModel, find_gguf, named_gguf
from shardwise.formats.gguf.tokenizer import gguf_tokenizer
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.devices import accelerators, device_name, supports_bfloat16
from shardwise.machine.group import Group
from shardwise.model.from_gguf import from_gguf
from shardwise.model.languages import has_language_codes, set_languages
from shardwise.model.lora.files import (
    Adapter,
    adapter_in,
    as_trained,
    merged,
    refuse_changed_base,
    training_quantisation,
)
from shardwise.model.lora.mixing import with_adapters
from shardwise.model.lora.starting import adapter_folder
from shardwise.model.quantise import flags_for, is_stored_quantised, quantised, scheme_of
from shardwise.model.resolve import resolve, to_quantise
from shardwise.model.spec import ModelSpec, from_model
from shardwise.model.tokenizer import load_tokenizer
from shardwise.options.base import parse
from shardwise.options.model import LoadOptions, ModelOptions, QuantisationOptions, spelt_out
from shardwise.options.unused import check_loading
from shardwise.planning.site import Site
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.assembly import free_dropped_models
from shardwise.runtime.miniature import mixable_layers

logger = logging.getLogger(__name__)

_RENAMED = 0.005  # the share of tokens that may differ, as spare special tokens do within a family


def model_options(
    values: Mapping[str, Any], group: type[ModelOptions] = ModelOptions
) -> tuple[ModelOptions, Tokenizer | None]:
    """Returns the options, and apart from them a tokenizer that the caller built."""
    values = spelt_out(values)
    tokenizer = values.get("tokenizer")
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        return parse(group, values), None
    return parse(group, {**values, "tokenizer": None}), tokenizer


@dataclass(frozen=True)
class Opened:
    spec: ModelSpec
    tokenizer: Tokenizer
    folders: Sequence[ModelFolder]
    """The folders that the weights are read from, an adapter's before its base's."""
    quantisation: QuantisationOptions
    """The options that were given, with those that an adapter recorded."""


def open_model(
    model: Any,
    options: ModelOptions,
    tokenizer: Tokenizer | None = None,
    *,
    weights: bool = True,
    quantise: bool = True,
    dry_run: bool = False,
    config_only: bool = False,
    for_adapter: ModelFolder | None = None,
) -> Opened:
    """A `dry_run` downloads no model's weights. If they are not at hand, the result is good only for planning.

    An adapter's base is quantised as it was in training, and so is a model that is opened as the base `for_adapter`.
    With `config_only`, which is for `plan`, the result has neither weights nor a tokenizer.
    """
    check_loading(options, model)
    free_dropped_models()
    weights = weights and not config_only
    if isinstance(model, str | os.PathLike):
        named = ModelFolder(os.fspath(model), options.revision, download_weights=not dry_run)
        if not named.is_local and (gguf := find_gguf(named, options.gguf_file)):
            named = gguf
            if weights and not (dry_run or gguf.is_at_hand):
                _check_header(gguf, options, needs_tokenizer=tokenizer is None and not options.tokenizer, runs=quantise)
        if quantise and for_adapter is None:
            named = to_quantise(named, options)
        spec, folders = resolve(named, options.trust_remote_code, weights, options.gguf_file)
        holders = [folder for folder in folders[:-1] if folder.find("tokenizer_config.json")] + folders[-1:]
    else:
        spec, folders = from_model(model), []
        holders = [ModelFolder(model.name_or_path)] if model.name_or_path else []
    if quantise:
        if adapter := for_adapter or (folders[0] if len(folders) > 1 else None):
            options = as_trained(options, adapter, spec)
        spec = quantised(spec, options)
        if spec.not_applied:
            logger.warning(
                "%s quantises its %s as well as its weights. Only the weights' quantisation is applied here, "
                "so the answers can differ a little from vLLM's.",
                *(folders[-1].name, spec.not_applied),
            )
    if config_only:
        return Opened(spec, None, folders, options)
    if tokenizer is None:
        holders = [ModelFolder(options.tokenizer)] if options.tokenizer else holders
        if not holders:
            raise ShardwiseError("This model was built in memory, so it has no tokenizer. Pass one as tokenizer=.")
        gguf = named_gguf(holders[0])
        tokenizer = gguf_tokenizer(gguf) if gguf else load_tokenizer(holders[0], options.trust_remote_code)
    elif has_language_codes(tokenizer):
        tokenizer = copy.deepcopy(tokenizer)  # the caller's keeps its languages
    scheme = scheme_of(options) if weights else None
    if scheme and scheme.needs_bitsandbytes([device_name(options.device)] if options.device else accelerators()):
        bitsandbytes()  # imported early, so that the plan counts its memory and a missing extra is refused at once
    if isinstance(options, LoadOptions) and options.lora_modules:
        adapters = {name: _shared_adapter(path, spec, tokenizer, options) for name, path in options.adapters().items()}
        spec = with_adapters(spec, adapters, mixable_layers(spec))
    return with_languages(Opened(spec, tokenizer, folders, options), options)


def open_related(
    given: Any, flag: str, tokenizer: Tokenizer, options: ModelOptions, *, dry_run: bool = False
) -> tuple[ModelSpec, Tokenizer]:
    """Opens another model with this tokenizer. Either may have tokens added after the other's last."""
    in_memory = getattr(given, "name_or_path", None) == ""  # it has no tokenizer to compare
    plain = ModelOptions(trust_remote_code=options.trust_remote_code)
    opened = open_model(given, plain, tokenizer if in_memory else None, dry_run=dry_run)
    fewer, more = sorted((opened.tokenizer.get_vocab(), tokenizer.get_vocab()), key=len)
    differing = sum(more.get(token) != index for token, index in fewer.items())
    if differing > _RENAMED * len(fewer):
        raise ShardwiseError(
            f"{opened.spec.name} has another tokenizer than the model: {differing:,} tokens differ.\n"
            f"Give {flag} a model of the same family."
        )
    return opened.spec, opened.tokenizer


def _shared_adapter(path: str, base: ModelSpec, tokenizer: Tokenizer, options: ModelOptions) -> Adapter:
    """Reads one of --lora-modules, and warns where the base that all of them share is not as it was in training."""
    folder = adapter_folder(path)
    adapter, differences = adapter_in(folder, "Give --lora-modules a PEFT adapter, such as NAME=RUN/adapter."), []
    own_base = adapter.settings.base_model_name_or_path or base.name
    if Path(own_base).resolve() == Path(base.name).expanduser().resolve():
        refuse_changed_base(adapter, base)
    else:
        differences.append(f"the base {own_base}")
    if (trained := training_quantisation(folder)) and not is_stored_quantised(base):
        differences += {flags_for(trained)} - {flags_for(options)}
    if (template := folder.find("chat_template.jinja")) and template.read_text("utf-8") != tokenizer.chat_template:
        differences.append(f"the chat template {template}")
    for difference in differences:
        logger.warning("%s was trained with %s, so its answers can differ here.", path, difference)
    return adapter


def with_languages(opened: Opened, options: ModelOptions) -> Opened:
    """Sets the tokenizer's languages, and the token that generation starts from."""
    return replace(opened, spec=set_languages(opened.spec, opened.tokenizer, options.src_lang, options.tgt_lang))


def _check_header(gguf: GgufModel, options: ModelOptions, *, needs_tokenizer: bool, runs: bool) -> None:
    """Refuses a GGUF file before its download if it cannot be read, or if not even the smallest job would fit."""
    spec = from_gguf(gguf, weights=False)
    if needs_tokenizer:
        gguf_tokenizer(gguf)
    if runs and not (torch.distributed.is_initialized() and accelerators()):  # a rank must not survey the others' GPUs
        spec, site = quantised(spec, options), Site.of(spec, options, Group())
        LoadedModel(spec, arithmetic_dtype(site)).new_planner(site).plan(Generating(length=8, new_tokens=8))


def with_adapter(opened: Opened, name: str) -> Opened:
    """Puts an adapter on this base, whichever base its own config names. Its tokenizer wins if it has one."""
    folder = ModelFolder(name)
    adapter = adapter_in(folder)
    tokenizer = load_tokenizer(folder) if folder.find("tokenizer_config.json") else opened.tokenizer
    return replace(opened, spec=merged(opened.spec, adapter), tokenizer=tokenizer, folders=[folder, *opened.folders])


def arithmetic_dtype(site: Site) -> torch.dtype:
    """Unless it is given, this is bfloat16, or float32 if a device without bfloat16 cannot be left out."""
    given = {site.options.dtype, site.options.bnb_4bit_compute_dtype or "auto"} - {"auto"}
    if len(given) > 1:
        raise ShardwiseError("--dtype and --bnb-4bit-compute-dtype disagree. Give one of them.")
    site.group.check_same({"dtype": next(iter(given), "auto")}, "Give every machine the same --dtype.")
    if given:
        return cast(torch.dtype, getattr(torch, given.pop()))
    cards, devices = dict(zip(site.imagined, site.cards, strict=False)), site.survey().compute
    lacking = [each for each in devices if not (cards[each].bfloat16 if each in cards else supports_bfloat16(each))]
    if mixed := 0 < len(lacking) < len(devices):
        remedy = "--dtype float16 is fast on every card."
        logger.warning("There is no bfloat16 arithmetic on %s, which is slow to use. %s", ", ".join(lacking), remedy)
    must_use = bool(lacking) and (not mixed or site.stores is not None)
    return torch.float32 if any(site.group.all_gather(must_use)) else torch.bfloat16
