"""What generation does when little is said: seeds, temperatures and lengths."""

import json
import re
from collections import Counter

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.api.planned_model import EnginePlanner
from shardwise.tasks.generation import settings
from tests.support import models, oracle

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}{{ 'a:' * add_generation_prompt }}"
CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"suppress_tokens": [models.END]}


def saved(folder, family="llama", positions=None, **generation):
    changes = {"max_position_embeddings": positions, "num_hidden_layers": 1} if positions else {}
    models.save(models.build(family, **changes), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    return folder


def tokens(found):
    return [each.token_ids for completions in found for each in completions]


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("llama"))


def test_prompts_and_neighbouring_seeds_share_no_random_numbers(lm, checkpoint):
    how = {"do_sample": True, "temperature": 50.0, "top_k": 0, "max_new_tokens": 4}
    prompts = [f"{number}:" for number in range(40)]
    found = tokens(lm.generate(prompts, seed=1, **how))
    assert max(Counter(each[0] for each in found).values()) <= 3
    assert found[0] == oracle.generate(models.reference(checkpoint("llama")), prompts[0], seed=1, **how)[0][0]
    assert tokens(lm.generate(prompts[:5], seed=1, batch_size=2, **how)) == found[:5]
    one, two = (set(map(tuple, tokens(lm.generate(["Hi"] * 5, seed=seed, **how)))) for seed in (1, 2))
    assert len(one | two) == 10


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"temperature": 5}, {"do_sample": True, "temperature": 5.0}),
        ({"top_p": 0.99}, {"do_sample": True, "top_p": 0.99}),
        ({"top_k": -1}, {"do_sample": True, "top_k": 0}),
        ({"temperature": 0, "do_sample": True}, {}),
        ({"temperature": 5, "do_sample": False}, {}),
    ],
)
def test_the_settings_of_sampling_decide_whether_to_sample(lm, checkpoint, given, meant):
    expected = oracle.generations(models.reference(checkpoint("llama")), ["Hi"], seed=2, max_new_tokens=6, **meant)
    oracle.assert_same_completions(lm.generate("Hi", seed=2, max_new_tokens=6, **given), expected)


def test_a_models_own_settings_may_be_written_as_for_vllm(lm, tmp_path):
    own = shardwise.load(saved(tmp_path, do_sample=True, temperature=0.0, top_k=-1))
    assert tokens(own.generate("Hi")) == tokens(lm.generate("Hi"))
    how = {"temperature": 9, "seed": 1}
    assert tokens(own.generate("Hi", **how)) == tokens(lm.generate("Hi", top_k=0, **how))
    with pytest.raises(ShardwiseError, match="temperature is 0"):
        own.generate("Hi", do_sample=True)


def test_a_setting_of_beams_needs_beams_unless_one_is_asked_for(lm):
    with pytest.raises(ShardwiseError, match="--length-penalty applies only to beam search"):
        lm.generate("Hi", length_penalty=2)
    assert tokens(lm.generate("Hi", length_penalty=2, num_beams=1)) == tokens(lm.generate("Hi"))


@pytest.mark.parametrize(
    ("own", "lengths"), [({}, [20, 89]), ({"max_length": 20}, [18, 89]), ({"max_new_tokens": 500}, [94, 89])]
)
def test_a_chat_may_fill_the_context_and_the_closing_line_counts_what_was_cut(own, lengths, tmp_path, command):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi"}) + "\n" + json.dumps({"messages": CHAT}))
    folder = saved(tmp_path / "model", **ENDLESS, **own)
    status, output, errors = command("generate", folder, "--input", tmp_path / "in.jsonl", "--json")
    assert [len(json.loads(line)["completions"][0]["token_ids"]) for line in output.splitlines()] == lengths
    assert (status, "2 completions were cut" in errors) == (0, True)


def test_a_schema_and_an_encoder_decoder_model_go_past_twenty_tokens(lm, tmp_path, monkeypatch):
    assert json.loads(lm.generate("Hi", json_schema={"const": "x" * 30})[0][0].text) == "x" * 30
    monkeypatch.setattr(settings, "LONGEST_ANSWER", 40)
    assert len(tokens(shardwise.load(saved(tmp_path, "t5", **ENDLESS)).generate("Hi"))[0]) == 40


def test_the_default_limit_takes_little_room_from_the_batch(tmp_path, command):
    (tmp_path / "in.txt").write_text("Hi\n" * 256)
    job = ["generate", saved(tmp_path / "model", positions=4096), "--input", tmp_path / "in.txt", "--chat", "--dry-run"]

    def peak(*more):
        return json.loads(command(*job, "--json", "--hardware", "80GiB", *more)[1])["peak_bytes"]["cuda:0"]

    card = ["--hardware", f"{peak('--max-new-tokens', 20) * 1.2 / 2**20:.0f}MiB"]
    short, usual, long = (
        int(re.search(r"(\d+) prompts at once", command(*job, *card, *more)[1])[1])
        for more in (["--max-new-tokens", 20], [], ["--max-new-tokens", 2048])
    )
    assert short == 256 and usual >= 128 > long


def test_completions_are_cut_and_not_refused_where_no_more_fits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(EnginePlanner, "fitting", lambda _, capacity: capacity.new_tokens <= 20)
    ((found,),) = shardwise.load(saved(tmp_path, **ENDLESS)).generate([CHAT])
    assert (len(found.token_ids), found.finish_reason, "cut at 20 tokens" in caplog.text) == (20, "length", True)


def test_a_models_penalty_alpha_is_refused_only_where_it_means_contrastive_search(tmp_path):
    folder = saved(tmp_path, penalty_alpha=0.6, top_k=4)
    lm, model = shardwise.load(folder), models.reference(folder)
    with pytest.raises(ShardwiseError, match="penalty_alpha"):
        lm.generate("Hi")
    for how in ({"do_sample": True, "seed": 1}, {"num_beams": 2}):
        wanted = oracle.generate(model, "Hi", max_new_tokens=4, **how)[0][0]
        assert tokens(lm.generate("Hi", max_new_tokens=4, **how)) == [wanted]
