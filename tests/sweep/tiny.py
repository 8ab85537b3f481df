"""A tiny random model of any architecture in transformers, from its default config."""

import copy
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardwise import compat
from tests.support import patches
from tests.support.models import END, VOCABULARY
from tests.sweep.settings import AFTER_SHRINKING, BEFORE_SHRINKING

_BLOCKS, _CONTEXT = 3, 128
_MOST_PARAMETERS = 12_000_000
_NAMES = {
    "wrapper": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ARCHITECTURES = sorted({kind for names in _NAMES.values() for kind in names})

# These say which blocks are of which kind. They are made small before the config derives its lists from them.
_PATTERNS = {
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r"attn_layer_period|(en|de)coder_sparse_step|layer_group_size|n_layers_per_attn_res_block|num_layers_per_stack": 2,
}
_SMALL = {
    r"max_(\w+_)?position(_embedding)?s|n_positions|n_ctx|max_seq_len|context_length": _CONTEXT,
    r"n_(in|out)put_layers|n_recurrent_layers|\w+_(en|de)coder_layers|aligner_num_add_layers|resampler_depth": 1,
}
_IN_TOWERS = {
    r"(\w+_)?(layers|depth|blocks)": 1,
    r"(\w+_)?(dim|channels?|width|filters|features|feats|d_model|d_ff|embeddings|embeds|patches|positions)(_\w+)?": 64,
    r"(?!patch|window|kernel)(\w+_)?(?<!patch_)(?<!kernel_)(?<!merge_)size|resolution": 64,
}
_TOKENS = {"pad": 0, "bos": END, "eos": END, "decoder_start": 0, "forced_eos": None, "forced_bos": None}


def model_class(config):
    """The class that is published: a wrapper with its towers, and an encoder-decoder model whole."""
    order = ["seq2seq", "wrapper"] * config.is_encoder_decoder + ["wrapper", "causal", "seq2seq"]
    return getattr(
        transformers, next(_NAMES[each][config.model_type] for each in order if config.model_type in _NAMES[each])
    )


def _parts(config):
    yield config
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from _parts(part)


def _lower(config, limits):
    for name, value in dict(vars(config)).items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if limit and type(value) is int and value > limit and not name.endswith(("_id", "_index")):
            setattr(config, name, limit)


def _one_block_of_each_kind(config):
    """And the last block, as some families treat it apart."""
    settings = compat.block_settings(config)
    kept = {settings.index(each) for each in settings[:-1]} | {len(settings) - 1} if settings else set()
    spare = (at for at in range(max(len(settings), _BLOCKS)) if at not in kept)
    while len(kept) < _BLOCKS:
        kept.add(next(spare))
    return sorted(kept)[: len(settings) or None][-6:]


def _set_tokens(config):
    """The tokens that stand for images and the like are the vocabulary's spare ones, which no text gives."""
    others = [name for name in vars(config) if re.search(r"(_id|token_index)$", name) and "layer" not in name]
    for at, name in enumerate(others):
        if (role := name.removesuffix("_token_id")) in _TOKENS:
            setattr(config, name, _TOKENS[role])
        elif type(vars(config)[name]) is int and vars(config)[name] >= VOCABULARY:
            setattr(config, name, VOCABULARY - 1 - at % 12)


def _change(config, settings):
    for path, value in settings.items():
        *owners, name = path.split(".")
        owner = config
        for each in owners:
            owner = getattr(owner, each)
        setattr(owner, name, copy.deepcopy(value))


def tiny_config(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(BEFORE_SHRINKING.get(kind, {})))
    of_text = list(compat.text_configs(config))
    for part in _parts(config):
        if any(part is each for each in of_text):
            compat.keep_blocks(part, _one_block_of_each_kind(part))
            _lower(part, _PATTERNS | _SMALL | {r"\w*(projector|projection|alignment|merged|vision)_\w*(size|dim)": 64})
        else:
            compat.keep_blocks(part, [0])
            _lower(part, _IN_TOWERS)
        compat.narrow_config(part, VOCABULARY)
        _set_tokens(part)
    for part in _parts(config):
        _change(part, AFTER_SHRINKING.get(part.model_type, {}))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = _TOKENS["decoder_start"]
    _change(config, changes)
    return type(config).from_dict(config.to_dict())  # so that it derives and checks its settings, as when it is loaded


class _TimmStandIn(transformers.PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.timm_model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.Linear(4, 4))
        self.post_init()


@contextmanager
def without_timm():
    """timm is not installed, and no text passes through its towers, so any module with weights serves."""
    from_config = transformers.AutoModel.from_config

    def build(config, **options):
        return (
            _TimmStandIn(config) if config.model_type in compat.building._FROM_TIMM else from_config(config, **options)
        )

    with ExitStack() as stack:
        with patches.optional():  # most models have no tower
            stack.enter_context(mock.patch.object(transformers.AutoModel, "from_config", build))
        yield


@without_timm()
def loaded(folder):
    """Plain transformers on one device, and the keys that it missed or had no place for."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    return model, {*report["missing_keys"], *report["unexpected_keys"]}


@without_timm()
def tiny_model(kind, **changes):
    """Its weights are large enough that a wrong position, mask or bias shows."""
    config = tiny_config(kind, **changes)
    build = model_class(config)._from_config
    with torch.device("meta"):
        count = sum(each.numel() for each in build(copy.deepcopy(config)).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"the smallest that the sweep can make has {count:,} weights")
    torch.manual_seed(0)
    model = build(config, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad and weight.ndim > 1:
                weight.normal_(0, max(weight.shape[-2:]) ** -0.5 * (2 if VOCABULARY in weight.shape else 0.8))
            elif weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
        if kind == "youtu":  # transformers does so on loading
            model.get_input_embeddings().weight[config.pad_token_id] = 0
    return model
