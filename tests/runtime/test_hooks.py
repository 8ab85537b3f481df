"""Hooks and hidden states, where they meet caches, threads and bad input. The matrix has the families and layouts."""

from itertools import count, islice

import numpy
import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.api import load
from shardwise.weights.sources import FileTensor
from tests.support import forecasts, layouts, models, oracle, own_code
from tests.support.quantised import NF4

BLOCK, LONG = "model.layers.1", "A beginning that is long enough to be kept as a prefix, " + "and on a folder's shelf"
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("llama"), device="cpu")


@pytest.fixture(scope="module")
def model(checkpoint):
    return models.reference(checkpoint("llama"))


def test_no_prefix_or_recorded_step_crosses_a_hook(checkpoint, model, tmp_path):
    lm = shardwise.load(checkpoint("llama"), device="cpu", prefix_cache_folder=tmp_path / "prefixes")
    plain = oracle.generations(model, [LONG], **GREEDY)
    oracle.assert_same_completions(lm.generate([LONG], **GREEDY), plain)
    files = {path: path.read_bytes() for path in (tmp_path / "prefixes").iterdir()}
    answers, strength = [plain], 0

    def scaled(states):
        return states * strength

    with lm.hook(BLOCK, scaled), own_code.hooked(model, [BLOCK], scaled):
        for strength in (-1, 0.01):  # noqa: B007 (the same function gives other numbers in the second call)
            answers.append(oracle.generations(model, [LONG], **GREEDY))
            oracle.assert_same_completions(lm.generate([LONG], **GREEDY), answers[-1])
    assert len(set(map(str, answers))) == 3
    assert files and files == {path: path.read_bytes() for path in (tmp_path / "prefixes").iterdir()}
    oracle.assert_same_completions(after := lm.generate([LONG], **GREEDY), plain)
    assert after[0][0].cached_tokens > 0


def test_a_hook_that_only_reads_sees_each_token_once_even_if_drafts_are_asked_for(lm, model, caplog):
    seen, prompt = [], "abcabcabcabcabc"
    with lm.hook(BLOCK, lambda states: seen.append(states.clone())):
        (completion,) = lm.generate(prompt, **GREEDY, speculate="lookup")[0]
    expected = own_code.hidden_states(model, oracle.encode(prompt) + completion.token_ids[:-1])[2]
    torch.testing.assert_close(torch.cat(seen), expected, atol=1e-4, rtol=1e-4)
    assert "--speculate lookup has no effect, because a hook" in caplog.text


def test_a_stream_goes_on_under_the_hooks_of_the_moment(lm, model):
    options = GREEDY | {"logit_bias": dict.fromkeys(range(2, 96), 50)}  # printable, so that each token is a piece
    biased = {"logits_processor": [lambda _, scores: scores + 50 * (torch.arange(270) < 96) * (torch.arange(270) > 1)]}
    with lm.hook(BLOCK, torch.neg):
        pieces = lm.stream(LONG, **options)
        first = next(pieces)
    ((tokens, _),) = oracle.generate(model, LONG + first, max_new_tokens=8 - len(first), **biased)
    assert "".join(pieces) == lm.tokenizer.decode(tokens)


def test_hooks_nest_and_may_write_in_place(lm, model):
    def shift(states):
        states += 1

    def both(states):
        return own_code.steer(states + 1)

    with lm.hook(BLOCK, shift):
        with lm.hook(BLOCK, own_code.steer), own_code.hooked(model, [BLOCK], both):
            oracle.assert_scores_alike(lm, model)
            own_code.assert_same_states(lm, model, [1, 2, 3])
        with own_code.hooked(model, [BLOCK], lambda states: states + 1):
            oracle.assert_scores_alike(lm, model)
    oracle.assert_scores_alike(lm, model)


def test_a_built_model_may_change_before_a_hook_and_close_inside_it(checkpoint):
    built = models.reference(checkpoint("llama"))
    lm = shardwise.load(built, tokenizer=models.byte_tokenizer(), device="cpu")
    built.lm_head.weight.data *= 2
    with lm.hook(BLOCK, own_code.steer):
        found = [score.logprob for score in lm.score(oracle.PAIRS)]
        with own_code.hooked(built, [BLOCK]):
            assert found == pytest.approx([oracle.logprob(built, *pair) for pair in oracle.PAIRS], abs=5e-4)
        built.lm_head.weight.data *= 2
        with pytest.raises(ShardwiseError, match="changed inside the block of a hook"):
            lm.score(oracle.PAIRS)
        lm.close()


def test_hooked_beams_outgrow_the_short_factors_of_longrope(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 40, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    config = models.transformers.Phi3Config(
        **models._GROUPED, vocab_size=270, pad_token_id=0, bos_token_id=1, eos_token_id=1, rope_parameters=rope,
        original_max_position_embeddings=40, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    lm = shardwise.load(models.save(models.transformers.Phi3ForCausalLM(config), tmp_path), device="cpu")
    search = GREEDY | {"num_beams": 4}
    with lm.hook(BLOCK, lambda _: None):
        found = lm.generate(LONG[:37], **search)
    assert found[0][0].token_ids == lm.generate(LONG[:37], **search)[0][0].token_ids


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda states: 1 / 0, r"The hook <lambda> on model.layers.1 raised ZeroDivisionError.*test_hooks.py, line"),
        (lambda states: states[:, :3], r"gave \[\d+, 3\], and must give a tensor of \[\d+, 32\]"),
        (lambda states: states.tolist(), "gave list, and must give a tensor"),
        ("steer", "raised TypeError"),
    ],
)
def test_a_bad_hook_is_named_and_leaves_the_model_usable(lm, model, function, message):
    for call in (lambda: lm.generate("Hi"), lambda: lm.score(oracle.PAIRS), lambda: list(lm.hidden_states("Hi"))):
        with pytest.raises(ShardwiseError, match=message), lm.hook(BLOCK, function):
            call()
    oracle.assert_generates_alike(lm, model, ["Hi"], max_new_tokens=4)


def test_a_hook_cannot_call_its_model_and_can_be_interrupted(lm, model):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(ShardwiseError, match="cannot call the model"), lm.hook(BLOCK, lambda _: lm.generate("Hi")):
        lm.generate("Hi")
    with pytest.raises(KeyboardInterrupt), lm.hook(BLOCK, interrupt):
        lm.generate("Hi")
    oracle.assert_generates_alike(lm, model, ["Hi"], max_new_tokens=4)


@pytest.mark.parametrize(
    "name", ["lm_head", "model", "model.layers", "", "model.layer.1", "model.layers.9", 1, [BLOCK]]
)
def test_a_module_that_no_pass_would_call_is_refused(lm, name):
    with pytest.raises(ShardwiseError, match=r"names no block.*Try model.layers.0"), lm.hook(name, torch.neg):
        pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"layers": [5]}, "from 0 to 4"),
        ({"layers": [-6]}, "from 0 to 4"),
        ({"layers": []}, "from 0 to 4"),
        ({"layers": 2}, "Give a list"),
        ({"layers": [1.0]}, "Give a list"),
        ({"pooling": "max"}, "Use .mean"),
        ({"pooling": ["mean"]}, "Use .mean"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, "no chat template"),
        ({"prompts": ["a" * 97]}, "context"),
        ({"prompts": [[270]]}, "outside the model's"),
    ],
)
def test_bad_requests_for_states_are_refused(lm, call, message):
    with pytest.raises(ShardwiseError, match=message):
        list(lm.hidden_states(**{"prompts": ["Hi"]} | call))


def test_a_hook_that_no_pass_called_gets_a_note(checkpoint, caplog):
    lm = shardwise.load(checkpoint("gpt2"))
    with lm.hook("transformer.h.0.attn.attn_dropout", lambda _: None), lm.hook("transformer.h.0", lambda _: None):
        lm.score([("a", "b")])
    assert "attn_dropout had no effect" in caplog.text and "h.0 had no effect" not in caplog.text


def test_layers_of_different_widths_are_refused(checkpoint):
    with pytest.raises(ShardwiseError, match="one width"):
        list(shardwise.load(checkpoint("opt"), device="cpu").hidden_states("Hi", layers=[0, -1]))


def test_states_of_one_prompt_no_prompt_and_prompts_that_begin_alike(lm, model):
    own_code.assert_same_states(lm, model, [-1, 0, 4, 0], ["The sky", "The", "The sky", "The sea", "a" * 96, [7]])
    assert [each.shape for each in lm.hidden_states("Hi")] == [(1, 2, 32)]
    assert list(lm.hidden_states([])) == []


def test_a_chat_is_read_and_scored_in_its_template(checkpoint, model):
    tokenizer, chat = models.byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    lm, text = shardwise.load(checkpoint("llama"), tokenizer=tokenizer, device="cpu"), "user:Hi|assistant:"
    states, from_pandas = lm.hidden_states([chat, numpy.array(chat)])
    for found in (states, from_pandas):
        torch.testing.assert_close(found[0], own_code.hidden_states(model, text)[-1], atol=1e-4, rtol=0)
    assert lm.score([(chat, "Yes")])[0].logprob == pytest.approx(oracle.logprob(model, text, "Yes"), abs=5e-4)
    with pytest.raises(ShardwiseError, match="is not a pair"):
        lm.score([("Hi", chat)])


def test_states_that_were_asked_for_under_a_hook_are_never_computed_without_it(lm):
    with lm.hook(BLOCK, torch.neg):
        states = lm.hidden_states("Hi")
    with pytest.raises(ShardwiseError, match="whose block has ended"), lm.hook(BLOCK, torch.abs):
        next(states)


def test_a_nan_under_a_hook_is_not_blamed_on_the_weights(lm):
    with pytest.raises(ShardwiseError, match=f"in {BLOCK}.\nCheck what your hooks"), lm.hook(BLOCK, torch.log):
        lm.generate("Hi")


def test_prompts_are_taken_as_their_states_are_wanted(lm, model, monkeypatch):
    """The prompts never end, and both they and the reader use the model meanwhile."""
    monkeypatch.setattr(load, "_WINDOW_TOKENS", 20)
    numbers = count()
    states = lm.hidden_states((lm.score([("a", "b")]) and f"Text {at}" for at in numbers), pooling="last")
    for at, found in enumerate(islice(states, 6)):
        torch.testing.assert_close(found[0], own_code.hidden_states(model, f"Text {at}")[-1][-1], atol=1e-4, rtol=0)
        lm.generate("Hi", max_new_tokens=1)
    assert next(numbers) == 8


def test_later_blocks_and_the_head_are_never_read(checkpoint, monkeypatch):
    lm = shardwise.load(checkpoint("llama"), **layouts.options_for("disk", checkpoint("llama")))
    names, read = {source: name for name, source in lm._session.spec.sources.items()}, set()
    real = FileTensor.matmul

    def noting(source, *arguments):
        read.add(names[source].removeprefix("model.")[: len("layers.0")])
        return real(source, *arguments)

    monkeypatch.setattr(FileTensor, "matmul", noting)
    list(lm.hidden_states(oracle.PROMPTS, layers=[1, 2]))
    assert read == {"layers.0", "layers.1"}


def test_a_quantised_model_gives_the_states_that_its_hooks_see(checkpoint):
    lm, seen = shardwise.load(checkpoint("llama"), device="cpu", dtype="bfloat16", **NF4), []
    with lm.hook(BLOCK, seen.append):
        (states,) = lm.hidden_states("Hello", layers=[2])
    assert states.dtype == torch.float32 and seen[0].dtype == torch.bfloat16 and states[0].equal(seen[0].float())


def states_within_the_forecast(folder):
    with forecasts.held_to_forecast(traced=True):
        lm = shardwise.load(folder, **layouts.options_for("mixed", folder, "sim:0", "sim:1"))
        assert {each.device.type for each in lm.hidden_states([LONG] * 3 + ["Hi"], layers=range(5))} == {"cpu"}


def test_states_keep_to_an_accelerators_forecast(simulator, checkpoint):
    simulator(states_within_the_forecast, checkpoint("llama"))


def test_an_empty_continuation_has_no_tokens_and_plain_scores_have_no_lists(lm):
    (empty,), (plain,) = lm.score([("Hi", "")], logprobs=True), lm.score([("Hi", "!")])
    assert (empty.token_ids, empty.token_logprobs, plain.token_ids, plain.token_logprobs) == ([], [], None, None)
