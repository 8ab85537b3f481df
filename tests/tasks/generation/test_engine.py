"""Whatever comes and goes beside it, each request gets what transformers and PEFT give it alone."""

import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.machine.process import process_settings
from shardwise.options.base import parse
from shardwise.options.generation import GenerationOptions
from shardwise.runtime.decode.paged import PagedDecoding
from tests.model.test_many_adapters import three_adapters
from tests.support import layouts, models, oracle
from tests.tasks.generation.test_penalties import as_processors

pytestmark = pytest.mark.shallow

FAMILIES = ["llama", "mistral-window", "deepseek-v2", "qwen3.5", "mixtral", "t5"]
OTHERS = ["gemma4", "gpt-oss", "nemotron-h", "mamba2", "gpt-neo", "bloom", "bart", "llama-dynamic-rope"]
SEARCHES = [
    {},
    {},
    {"do_sample": True},
    {"do_sample": True, "temperature": 0.6, "top_p": 0.8},
    {"do_sample": True, "min_p": 0.2, "num_return_sequences": 2},
    {"num_beams": 3, "num_return_sequences": 2},
]
EXTRAS = [{}, {}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.7, "logit_bias": {7: 2}}, {"top_logprobs": 2}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


def small_engine(lm, slots=None, **defaults):
    """Prompts take several passes, and with `slots` the pool runs out."""
    session = lm._session
    engine = session.engine(64, session.settings(parse(GenerationOptions, {"batch_size": 8} | defaults)))
    runner = engine.setup.runner
    if slots:
        runner.limit = replace(runner.limit, cache=runner.limit.cache._replace(slots=slots))
    engine.setup = replace(engine.setup, chunk=5)
    return engine


def request(lm, prompt, streamed=False, **options):
    session = lm._session
    return replace(session.request(prompt, session.settings(parse(GenerationOptions, options))), streamed=streamed)


def finish(engine):
    ended = {}
    while engine.unfinished:
        ended |= {output.request: output for output in engine.step() if output.ended}
    return ended


def random_request(chance, earlier, adapters, drafting):
    start = chance.choice([list(range(30, 50)), *earlier])[: chance.choice([0, 5, 17, 20])]
    prompt = start + [chance.randrange(2, 30) for _ in range(chance.randint(1, 4))] * chance.randint(1, 2)
    options = chance.choice(SEARCHES[:4] if drafting else SEARCHES) | chance.choice(EXTRAS)
    rows = options.get("num_beams", options.get("num_return_sequences", 1))
    options |= {"max_new_tokens": chance.randint(1, 30 // rows), "adapter": chance.choice(adapters)}
    return prompt, options | ({"seed": chance.randrange(99)} if options.get("do_sample") else {})


@process_settings()
def assert_random_requests_match(seed, folder, layout, scratch, count, devices=(), drafting=None):
    """Returns how often a request was dropped for want of pages, and how many tokens came from the cache."""
    chance = random.Random(seed)
    peers, paths = three_adapters(lambda: models.reference(folder), scratch)
    lm = shardwise.load(folder, lora_modules=paths, **layouts.options_for(layout, folder, *devices))
    engine = small_engine(lm, 60 + 30 * bool(drafting), **drafting or {})
    given, ended, deltas, aborted, dropped = {}, {}, defaultdict(list), set(), 0
    while len(given) < count or engine.unfinished:
        for _ in range(min(chance.choice([0, 1, 3]), count - len(given))):
            prompt, options = random_request(chance, [each[0] for each in given.values()], list(peers), drafting)
            streamed = chance.random() < 0.5
            given[engine.add(request(lm, prompt, streamed, **options))] = prompt, options, streamed
        if engine.unfinished and chance.random() < 0.03:
            engine.abort(number := chance.choice(list(engine.unfinished)))
            aborted.add(number)
        running = {number for number, job in engine.unfinished.items() if job.rows}
        for output in engine.step():
            assert output.request not in aborted | ended.keys() and output.error is None
            deltas[output.request] += output.deltas
            ended |= {output.request: output.completions} if output.ended else {}
        dropped += len(running & {number for number, job in engine.unfinished.items() if not job.rows})
        assert engine.running or engine.cache_use == 0
    assert ended.keys() | aborted == given.keys() and ended
    assert_no_page_leaked(engine)
    for number, completions in ended.items():
        prompt, options, streamed = given[number]
        model, own = peers[options.pop("adapter")], {"top_logprobs": options.pop("top_logprobs", None)}
        start = 1 if model.config.is_encoder_decoder else len(prompt)
        oracle.assert_same_completions([completions], [oracle.generate(model, prompt, **as_processors(options, start))])
        for index, each in enumerate(completions):
            pieces = [delta for delta in deltas[number] if delta.index == index]
            assert [token for delta in pieces for token in delta.token_ids] == (each.token_ids if streamed else [])
            assert "".join(delta.text for delta in pieces) == (each.text if streamed else "")
            assert len(each.top_logprobs or ()) == (len(each.token_ids) if own["top_logprobs"] else 0)
            assert each.cached_tokens < each.prompt_tokens == len(prompt)
    return dropped, engine.stats.cached_tokens


def assert_no_page_leaked(engine):
    """With every prefix evicted, the whole pool can be reserved."""
    decoding = engine.setup.runner.decoding()
    assert decoding.used == 0
    assert not isinstance(decoding, PagedDecoding) or decoding._cache.has_room(decoding.capacity)


def test_requests_that_are_dropped_and_recomputed_get_the_same_answers(checkpoint, tmp_path):
    dropped, cached = assert_random_requests_match(1, checkpoint("llama"), "resident", tmp_path, 14)
    assert dropped and cached


@pytest.mark.parametrize(("family", "layout"), [("qwen3.5", "half-on-disk"), ("t5", "disk")])
def test_a_few_random_requests(checkpoint, tmp_path, family, layout):
    assert_random_requests_match(1, checkpoint(family), layout, tmp_path, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, layout) for family in FAMILIES for layout in layouts.HOST_LAYOUTS]
    + [(each, "resident") for each in OTHERS],
)
def test_random_requests_on_the_host(checkpoint, tmp_path, family, layout):
    assert_random_requests_match(family + layout, checkpoint(family), layout, tmp_path, 20)


@pytest.mark.slow
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_requests_on_simulated_devices(simulator, checkpoint, tmp_path, family, layout):
    simulator(
        assert_random_requests_match, family + layout, checkpoint(family), layout, tmp_path, 10, ("sim:0", "sim:1")
    )


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["lookup", "self", "assistant"])
def test_random_requests_with_a_draft(checkpoint, tmp_path, draft):
    drafting = {"assistant_model": checkpoint("opt")} if draft == "assistant" else {"speculate": draft}
    assert_random_requests_match(draft, checkpoint("llama"), "disk", tmp_path, 20, drafting=drafting)


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("llama"), device="cpu")


@process_settings()
def test_a_nan_a_failing_schema_and_a_raising_callback_each_fail_alone(tmp_path):
    model = models.build("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[99] = math.nan
    models.save(model, tmp_path)
    lm, searches = shardwise.load(tmp_path, device="cpu"), [*SEARCHES[1:], {"json_schema": SCHEMA}]
    searches = [each | {"max_new_tokens": 8} | ({"seed": 1} if "do_sample" in each else {}) for each in searches]
    searches = [each | {"logit_bias": {99: -100}} for each in searches]
    expected = [lm.generate([[5, 6, 7]], **each)[0] for each in searches]

    def raising(ids, scores):
        return scores if ids.shape[1] < 5 else 1 / 0

    engine, bad = small_engine(lm, batch_size=16), [request(lm, [5, 6, 99]), request(lm, [5, 6], logit_bias={99: 100})]
    bad += [request(lm, [5, 6, 7]), request(lm, [5, 6, 7], json_schema=SCHEMA)]
    bad[2].settings.logits_processors = [raising]
    failing = list(map(engine.add, bad))
    good = [engine.add(request(lm, [5, 6, 7], **each)) for each in searches]
    ended = {output.request: output for output in engine.step()}
    spoilt = engine.unfinished[failing[3]].search
    spoilt.rows = [replace(spoilt.rows[0], tokens=(*spoilt.rows[0].tokens[:-1], 200))]  # the schema forbids it
    ended |= finish(engine)
    assert [[each.token_ids for each in ended[number].completions] for number in good] == [
        [each.token_ids for each in completions] for completions in expected
    ]
    errors = [repr(ended[number].error) for number in failing]
    for error, wanted in zip(errors, ["embed_tokens", "embed_tokens", "ZeroDivision", "schema"], strict=True):
        assert wanted in error
    assert_no_page_leaked(engine)


@process_settings()
def test_a_prompt_is_read_in_chunks_between_the_tokens_of_a_stream(lm):
    engine = small_engine(lm)
    stream = engine.add(request(lm, [3, 4], True, min_new_tokens=20, max_new_tokens=20))
    engine.step()
    joining = engine.add(request(lm, list(range(100, 130)), max_new_tokens=2))
    for read in (5, 10, 15):
        outputs = {output.request: output for output in engine.step()}
        assert (outputs[joining].read, len(outputs[stream].deltas)) == (read, 1)


@process_settings()
def test_a_prompts_log_probabilities_are_the_models(lm, checkpoint):
    engine, prompt = small_engine(lm), list(range(40, 70))
    first = engine.add(request(lm, prompt, max_new_tokens=1))
    finish(engine)
    asked = replace(request(lm, prompt, top_logprobs=3), prompt_logprobs=True)
    numbers = [engine.add(replace(asked, new_tokens=count)) for count in (0, 2)]
    expected = models.reference(checkpoint("llama"))(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    ended = finish(engine)
    assert first not in ended and [len(ended[each].completions[0].token_ids) for each in numbers] == [0, 2]
    for number in numbers:
        logprobs, tops = zip(*ended[number].prompt_logprobs, strict=True)
        assert logprobs == pytest.approx(expected[range(29), prompt[1:]].tolist(), abs=1e-4)
        assert [[each["token_id"] for each in top] for top in tops] == expected.topk(3).indices.tolist()


@process_settings()
def test_what_can_never_fit_is_refused(lm):
    engine = small_engine(lm)
    with pytest.raises(ShardwiseError, match="fewer completions"):
        engine.add(request(lm, [5], num_beams=40))
    number = engine.add(request(lm, [5] * 60, min_new_tokens=4, max_new_tokens=4))
    assert len(finish(engine)[number].completions[0].token_ids) == 4
