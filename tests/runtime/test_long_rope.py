import dataclasses

import pytest
import transformers

import shardwise
from tests.support import models, oracle

SWITCH = 24  # past the lengths that the probe tries
PROMPTS = [list(range(first, first + size)) for first, size in ((30, 19), (90, 19), (50, SWITCH), (70, 2), (110, 26))]
SEARCHES = [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "seed": 1, "num_return_sequences": 2}]


def build(kind):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0, 3.0, 5.0, 9.0] * 2, "factor": 8.0}
    rope |= {"rope_theta": 100.0, "original_max_position_embeddings": SWITCH}
    # Heads as wide as the probe's miniature, which is then built and allows the fast paths.
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
    sizes |= {"vocab_size": 270, "max_position_embeddings": 192, "initializer_range": 0.2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    own = {"original_max_position_embeddings": SWITCH} if kind == "phi3" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, **own, rope_parameters=rope)
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """Its folder, and a reference that reads the whole sequence in every step."""
    model = build("phi3")
    folder = models.save(model, tmp_path_factory.mktemp("phi3"))
    model.generation_config.use_cache = False
    return folder, model


@pytest.mark.parametrize(("search", "place"), list(zip(SEARCHES, ["disk", "cpu", "cpu"], strict=True)))
def test_decoding_across_the_switch_gives_transformers_tokens(phi3, search, place):
    lm = shardwise.load(phi3[0], device="cpu", device_map={"": place})
    assert lm._session.root.fast.attention
    oracle.assert_generates_alike(lm, phi3[1], PROMPTS, max_new_tokens=9, **search)


def test_so_do_a_stream_and_the_fallback(phi3):
    lm = shardwise.load(phi3[0], device="cpu")
    [(tokens, _)] = oracle.generate(phi3[1], PROMPTS[0], max_new_tokens=12)
    assert "".join(lm.stream(PROMPTS[0], max_new_tokens=12)) == lm.tokenizer.decode(tokens, skip_special_tokens=True)
    root = lm._session.root
    root.fast = dataclasses.replace(root.fast, attention=False, replay=False)
    oracle.assert_generates_alike(lm, phi3[1], PROMPTS[:2], max_new_tokens=9, num_beams=2)


@pytest.mark.parametrize("beams", [1, 3])
def test_reading_again_needs_no_larger_pass_or_cache_than_planned(phi3, beams):
    lm, passes = shardwise.load(phi3[0], device="cpu"), []
    lm._session.root.model.register_forward_pre_hook(
        lambda _, __, inputs: passes.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    lm.generate([[5, 6, 7]], min_new_tokens=26, max_new_tokens=26, num_beams=beams)
    assert lm._session.model.context.cache.shape == lm.plan.settings.limit.cache
    assert max(passes) <= lm.plan.settings.limit.tokens < SWITCH


def test_a_model_without_that_hook_keeps_its_cache_as_in_transformers():
    model = build("llama")
    lm = shardwise.load(model, tokenizer=models.byte_tokenizer(), device="cpu")
    oracle.assert_generates_alike(lm, model, PROMPTS[:1], max_new_tokens=12)


def test_a_model_whose_hook_changes_its_inputs_is_refused():
    config = transformers.XLMConfig(vocab_size=270, emb_dim=16, n_layers=1, n_heads=2, causal=True)
    lm = shardwise.load(transformers.XLMWithLMHeadModel(config), tokenizer=models.byte_tokenizer(), device="cpu")
    with pytest.raises(shardwise.ShardwiseError, match="appends a mask token"):
        lm.generate("Hi")
