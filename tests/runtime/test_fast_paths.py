from dataclasses import replace

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.runtime.root import FastPaths
from shardwise.runtime.runner import Runner
from tests.support import models, oracle


def fast_paths(folder):
    return shardwise.load(folder)._session.root.fast


@pytest.mark.parametrize("family", [*models.FAMILIES, "mistral-window", "llama-dynamic-rope", "mixtral"])
def test_the_named_families_take_every_fast_path(checkpoint, family):
    if family == "gptj" and transformers.__version__.startswith("5.17"):
        pytest.skip("GPT-J has no attention interface in this version")
    assert fast_paths(checkpoint(family)) == FastPaths(
        attention=True,
        packing="t5" not in family,
        joining=True,
        trees="t5" not in family,
        tiles="t5" not in family,
        parts="t5" not in family,
        head=True,
        replay="dynamic" not in family,
        experts=family == "mixtral",
    )


def test_the_probe_turns_down_what_would_be_wrong(checkpoint):
    assert fast_paths(checkpoint("bloom")) == FastPaths(head=True, own_padding=True)
    assert fast_paths(checkpoint("mamba")) == FastPaths(
        attention=True, head=True, replay=True, joining=True, whole_prompts=True
    )
    # BART's positions count the cache, so it is neither packed nor replayed.
    assert fast_paths(checkpoint("bart")) == FastPaths(attention=True, head=True, head_tail="bias")


def in_short_passes(lm, tokens, monkeypatch):
    """Lowers the plan's limit on a pass. Gives a list that gets the rows and the columns of each pass."""

    def limited(runner, root, context, limit, *rest, make=Runner.__init__, **options):
        make(runner, root, context, replace(limit, tokens=tokens), *rest, **options)

    monkeypatch.setattr(Runner, "__init__", limited)
    shapes = []
    lm._session.root.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return shapes


@pytest.mark.parametrize("family", ["gpt2-scaled-by-depth", "mistral-window", "gemma2-soft-caps", "llama-dynamic-rope"])
def test_prompts_read_in_chunks_give_the_same(checkpoint, family, monkeypatch):
    lm, prompts = shardwise.load(checkpoint(family), device="cpu"), [*oracle.PROMPTS, "Short one"]
    shapes = in_short_passes(lm, 7, monkeypatch)
    reference = models.reference(checkpoint(family))
    oracle.assert_generates_alike(lm, reference, prompts, num_beams=2, max_new_tokens=5, batch_size=2)
    assert max(columns for _, columns in shapes) == 7


@pytest.mark.parametrize("family", ["gpt2", "mistral-window"])
def test_a_shared_beginning_passes_through_the_model_once(tmp_path, family):
    folder = models.save(models.build(family, max_position_embeddings=400), tmp_path)
    lm, seen = shardwise.load(folder, device="cpu"), []
    lm._session.root.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    pairs = [
        ("shots " * 40 + question, choice) for question in ("Why?", "When?") for choice in (" yes", " no", " never")
    ]
    oracle.assert_scores_alike(lm, models.reference(folder), pairs)
    assert 240 < sum(seen) < 270


@pytest.mark.parametrize("task", [lambda lm: lm.generate("Hi"), lambda lm: lm.score([("Hi", " there")])])
def test_float16_overflow_names_the_module_and_the_remedy(tmp_path, task):
    model = models.build("neox")
    model.gpt_neox.layers[2].mlp.dense_h_to_4h.weight.data *= 300
    model.gpt_neox.layers[2].mlp.dense_4h_to_h.weight.data *= 3000
    folder = models.save(model, tmp_path)
    assert task(shardwise.load(folder, dtype="float32"))
    with pytest.raises(ShardwiseError, match=r"(?s)layers\.2\.mlp\.dense_4h_to_h.*--dtype bfloat16"):
        task(shardwise.load(folder, dtype="float16"))


@pytest.mark.parametrize("placement", [{}, {"device_map": {"": "disk"}}])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_half_precision_arithmetic_is_close(checkpoint, family, dtype, placement):
    lm = shardwise.load(checkpoint(family), dtype=dtype, **placement)
    oracle.assert_scores_alike(lm, models.reference(checkpoint(family)), tolerance=0.1 if dtype == "float16" else 1)
    assert len(lm.generate(oracle.PROMPTS, num_beams=2, min_new_tokens=3, max_new_tokens=3)[0][0].token_ids) == 3


def test_an_encoder_is_refused():
    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=32, vocab_size=270
    )
    with pytest.raises(ShardwiseError, match="see those after it"):
        shardwise.load(transformers.BertLMHeadModel(config), tokenizer=models.byte_tokenizer())


def test_a_model_of_one_block_takes_them_too(tmp_path):
    assert fast_paths(models.save(models.build("gpt2", num_hidden_layers=1), tmp_path)).trees
