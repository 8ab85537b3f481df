"""Makes a spec from a GGUF file alone."""

import torch
from transformers import GenerationConfig

from shardwise import compat
from shardwise.errors import first_line
from shardwise.formats.gguf.architectures import config_of
from shardwise.formats.gguf.location import GgufModel
from shardwise.formats.gguf.metadata import Metadata, damaged
from shardwise.formats.gguf.tensors import model_tensors
from shardwise.formats.gguf.tokenizer import Vocabulary
from shardwise.model.key_matching import match_tensors
from shardwise.model.spec import ModelSpec

SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def from_gguf(named: GgufModel, *, weights: bool = True) -> ModelSpec:
    """Without `weights`, or if they may not be downloaded, only the header of a file on the hub is fetched."""
    if weights and named.download_weights and not named.is_at_hand:
        from_gguf(named, weights=False)  # refuses from the header what cannot be read
        named.holder.weight_files(named.parts())
    contents = named.contents()
    vocabulary = Vocabulary(contents.name, contents.metadata)
    roles = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
    config, variant = config_of(contents, {key: vocabulary.id_of(role) for key, role in roles.items()})
    model_class = compat.model_class_for(config, named.name, None, trust_remote_code=False)
    try:
        model = compat.build_empty(model_class, config, torch.float32)
    except (ValueError, AssertionError, RuntimeError) as error:
        raise damaged(named.name, f"transformers cannot build its model ({first_line(error)})") from error
    stored = model_tensors(model, contents, variant)
    sources = match_tensors(model, stored, named.name, own_head=False)
    generation_config = GenerationConfig.from_model_config(config)
    ends = vocabulary.end_ids()
    generation_config.eos_token_id = ends if ends[1:] else next(iter(ends), None)
    generation_config.suppress_tokens = vocabulary.suppressed_ids() or None
    # The author's settings apply under --do-sample. A file does not say whether to sample.
    sampling = Metadata(contents.name, contents.metadata, "general.sampling.")
    settings = {name: sampling.get(key, int if key == "top_k" else float, 0) for key, name in SAMPLING.items()}
    compat.set_attributes(generation_config, {key: value for key, value in settings.items() if value > 0})
    return ModelSpec(named.name, model_class, config, generation_config, sources)
