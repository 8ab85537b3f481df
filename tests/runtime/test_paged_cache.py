"""Rows are admitted, forked and freed at random in a pool that runs out, and each gets transformers' own logits."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import shardwise
from shardwise.machine.process import process_settings
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime import limits
from shardwise.runtime.cache import paged
from shardwise.runtime.decode import paged as paged_decoding
from shardwise.runtime.decode.decoding import Node, Prompt
from shardwise.runtime.limits import CacheShape
from tests.support import layouts, models, patches

SMALL = CacheShape(slots=70, rows=6, length=50, added=24, seen=100, snapshots=4)
QUICK = ("gemma2-soft-caps", "t5", "falcon-h1")
KINDS = ["gpt2", "mistral-window", "llama-dynamic-rope", "mixtral", "bart", "bloom", "mamba", *QUICK]
KINDS += [each for each in (*models.VARIANTS, *models.HYBRIDS) if each not in KINDS]


def shrink(patch):
    """Makes prefixes, snapshots and windows matter for rows of a few dozen tokens."""
    thresholds = {"_HEADROOM": 1, "_WORTH_WAITING": 4, "_RENDERED_AGAIN": 3, "_WORTH_A_SNAPSHOT": 5}
    with patches.optional():  # Each kind of model reads only some of them.
        patch.setattr(paged, "FEWEST_REUSED", 3)
        for module in (paged, limits):
            patch.setattr(module, "WINDOW_MARGIN", 2)
        for name, value in thresholds.items():
            patch.setattr(paged_decoding, name, value)


def open_decoding(lm, shape=SMALL, tokens=24):
    with process_settings():
        runner = lm._session.runner(Generating(8, 8))
    runner.limit = replace(runner.limit, tokens=tokens, cache=shape)
    return runner.decoding()


def read(decoding, ids, **fields):
    row = decoding.admit(Prompt(ids, 4, **fields))
    while row.unread:
        found = decoding.read([row])
    return row, found[row][-1]


@torch.no_grad()
def own_logits(model, ids, reply):
    """Dynamic rotary scaling gives each token of a reply its own frequencies, so that needs the model's cache."""
    if model.config.is_encoder_decoder:
        return model(torch.tensor([ids]), decoder_input_ids=torch.tensor([[0, *reply]])).logits[0]
    if (getattr(model.config, "rope_parameters", None) or {}).get("rope_type") != "dynamic":
        return model(torch.tensor([ids + reply]), use_cache=False).logits[0]
    model(torch.tensor([[2]]))  # This resets the scaling.
    outputs = [model(torch.tensor([ids]))]
    outputs += [model(torch.tensor([[token]]), past_key_values=outputs[0].past_key_values) for token in reply]
    return torch.cat([each.logits[0] for each in outputs])


def assert_counts_are_exact(cache):
    held = Counter(
        (id(pool), slot) for row in (*cache.live, *cache.kept) for pool, own in cache._holdings(row) for slot in own
    )
    for pool in (*cache.pools, cache.states):
        counts = [held[id(pool), slot] for slot in range(2, len(pool._counts))]
        assert pool._counts[2:].tolist() == counts
        assert sorted(pool._stack[: pool.free] - 2) == [slot for slot, count in enumerate(counts) if not count]


class RandomUser:
    def __init__(self, lm, model, seed, shape=SMALL):
        self.random, self.model, self.fast = random.Random(seed), model, lm._session.root.fast
        self.decoding, self.start = open_decoding(lm, shape), [0] if model.config.is_encoder_decoder else []
        self.replies, self.texts, self.met = {}, [self.tokens(12)], Counter()

    def tokens(self, count):
        return [self.random.randrange(2, 250) for _ in range(count)]

    def check(self, row, logits, more=()):
        expected = own_logits(self.model, row.prompt.ids, [*self.replies[row], *more])[-1]
        assert (logits.cpu() - expected).abs().max() < 3e-4 * expected.abs().max()
        self.met["checked"] += 1

    def admit(self):
        old = self.random.choice(self.texts[-3:])
        ids = (old[: len(old) - self.random.choice([0, 0, 2, 8, 99])] + self.tokens(self.random.randint(1, 9)))[:22]
        reply = self.tokens(self.random.choice([0, 0, 0, 2]))
        row = self.decoding.admit(Prompt(ids, 14, 2, self.start + reply))
        self.met["admitted" if row else "waited"] += 1
        if row:
            self.replies[row] = reply
            self.texts.append(ids)

    def free(self, row):
        self.texts.append(row.prompt.ids + self.replies.pop(row))
        self.decoding.free(row, keep=self.random.random() < 0.8)

    def read(self):
        if unread := [row for row in self.replies if row.unread]:
            for row, logits in self.decoding.read(unread, self.random.choice([7, 24, None])).items():
                self.check(row, logits[-1])
                self.met["cached"] += row.cached

    def step(self):
        for row in [row for row in self.replies if not row.unread]:
            if len(self.replies[row]) >= 14 or self.random.random() < 0.1:
                self.free(row)
            elif sum(each.family is row.family for each in self.replies) == 1 and self.random.random() < 0.3:
                self.replies[self.decoding.fork(row)] = list(self.replies[row])
        checks_trees = self.fast.trees and self.random.random() < 0.3 and self.decoding._switch > 99
        while (rows := [row for row in self.replies if not row.unread]) and not self.decoding.reserve(
            rows, 1 + 2 * checks_trees
        ):
            self.free(list(self.replies)[-1])
            self.met["dropped"] += 1
        self.random.shuffle(rows)
        if rows and checks_trees:
            self.check_tree(rows[0])
        elif rows:
            tokens = self.tokens(len(rows))
            for row, token, logits in zip(rows, tokens, self.decoding.step(rows, tokens), strict=True):
                self.replies[row].append(token)
                self.check(row, logits)

    def check_tree(self, row):
        tokens = self.tokens(3)
        nodes = [Node(row, token, path) for token, path in zip(tokens, [(0,), (0, 1), (0, 2)], strict=True)]
        self.check(row, self.decoding.check(nodes)[2], tokens[::2])
        if self.random.random() < 0.8:
            self.decoding.accept(nodes[2:])
            self.replies[row] += tokens[::2]


def use_at_random(folder, turns, shape=SMALL, **options):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        lm = shardwise.load(folder, **options or {"device": "cpu"})
        user = RandomUser(lm, models.reference(folder), 0, shape)
        for _ in range(turns):
            for _ in range(user.random.choice([0, 1, 3])):
                user.admit()
            user.read()
            user.step()
            if user.fast.shared_cache:
                assert_counts_are_exact(user.decoding._cache)
        user.decoding.close()
    if user.fast.shared_cache:
        cache = lm._session.model.context.cache
        cache.resize(shape._replace(slots=30))
        assert_counts_are_exact(cache)
        assert not user.decoding.used
        assert not any(each[0].any() for pool in cache.pools for each in pool.tensors.values())
    return user.met, user.fast


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in KINDS]
)
def test_each_row_gets_its_own_logits_and_no_slot_leaks(checkpoint, family):
    met, fast = use_at_random(checkpoint(family), 30)
    assert fast.shared_cache or family == "bloom", "The probe rejected the paged cache, so the fallback was tested."
    assert met["waited"] and met["checked"] > 25
    assert met["cached"] or not fast.prompt_chunks or family in ("t5", "bart", "llama-dynamic-rope")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v2", "t5", "lfm2", "falcon-h1"])
@pytest.mark.parametrize("layout", ["one", "split"])
def test_so_it_is_on_simulated_devices(simulator, checkpoint, family, layout):
    folder = checkpoint(family)
    options = {"device": "sim:0"} if layout == "one" else layouts.options_for(layout, folder, "sim:0", "sim:1")
    assert simulator(on_devices, folder, options)["checked"] > 25


def on_devices(folder, options):
    return use_at_random(folder, 20, **options)[0]


@pytest.mark.parametrize("family", ["llama", pytest.param("falcon-h1", marks=pytest.mark.slow)])
def test_one_rows_nan_reaches_no_other(tmp_path, family, monkeypatch):
    """The bad token spoils the keys before it in its pass, and those of the slots that later rows are given."""
    shrink(monkeypatch)
    model = models.build(family, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[9] = torch.nan
    decoding, ids = open_decoding(shardwise.load(models.save(model, tmp_path), device="cpu")), list(range(20, 30))
    bad, good = (decoding.admit(Prompt(each, 4)) for each in ([*ids, 9, 5], [5, 6, 7]))
    while unread := [row for row in (bad, good) if row.unread]:
        decoding.read(unread)
    logits = decoding.step([bad, good], [5, 5])
    assert logits[0].isnan().all()
    torch.testing.assert_close(logits[1], own_logits(model, [5, 6, 7], [5])[-1], atol=1e-3, rtol=0)
    decoding.free(bad)
    _, logits = read(decoding, [*ids, 8])
    torch.testing.assert_close(logits, own_logits(model, [*ids, 8], [])[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["mistral-window", "lfm2"])
def test_a_chats_next_turn_goes_on_from_its_reply_or_from_before_the_prompts_end(checkpoint, family, monkeypatch):
    shrink(monkeypatch)
    decoding, ids = open_decoding(shardwise.load(checkpoint(family), device="cpu")), list(range(20, 50))
    row, _ = read(decoding, ids)
    for token in (5, 6, 7):
        decoding.step([row], [token])
    decoding.free(row)
    for turn, fields, fewest in (([*ids, 5, 6, 7, 8], {}, 33), ([*ids[:-2], 9, 9], {}, 27), (ids, {"key": "other"}, 0)):
        row, logits = read(decoding, turn, **fields)
        assert fewest <= row.cached <= fewest + 1
        torch.testing.assert_close(
            logits, own_logits(models.reference(checkpoint(family)), turn, [])[-1], atol=1e-3, rtol=0
        )
        decoding.free(row, keep=False)


@pytest.mark.parametrize(
    "family", ["gpt2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("jamba", "lfm2", "bloom"))]
)
def test_every_positions_logits_come_a_slice_at_a_time(checkpoint, family):
    decoding, ids = open_decoding(shardwise.load(checkpoint(family), device="cpu")), list(range(20, 41))
    row, slices = decoding.admit(Prompt(ids, 0, all_logits=True)), []
    while row.unread:
        slices.append(decoding.read([row])[row].clone())
    assert max(map(len, slices)) <= 8
    torch.testing.assert_close(
        torch.cat(slices), own_logits(models.reference(checkpoint(family)), ids, []), atol=1e-3, rtol=0
    )


def test_one_long_prompt_among_short_ones_needs_the_cache_of_their_sum(tmp_path):
    lm = shardwise.load(models.save(models.build("llama", max_position_embeddings=9000), tmp_path), device="cpu")
    tokens, per_token = 8000 + 200 * 20, 4 * 2 * 2 * 8 * 4
    with process_settings():
        plan = lm._session.model.nearest(Generating(8000, 10, 201, fill=tokens / 201 / 8000), Counter())
    prompts = plan.settings.limit.prompts
    assert prompts > 30
    assert 8000 + 30 * prompts < plan.memory_by_use["cpu"]["cache"] / per_token < 1.05 * (tokens + 201 * 11)
