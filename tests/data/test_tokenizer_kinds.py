"""From text to ids, labels and scores, each kind of tokenizer is held to its own calls."""

import copy
import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.api.data import example_builder_for
from shardwise.api.opening import open_model
from shardwise.data.dataset import read_datasets
from shardwise.options.base import parse
from shardwise.options.data import ReadingOptions
from shardwise.options.model import ModelOptions
from shardwise.options.training import ObjectiveOptions
from tests.support import models, tokenizer_kinds
from tests.support.tokenizer_kinds import CAUSAL, ENCODER_DECODER, LANGUAGES, SOURCE, TARGET, TRANSLATING, languages

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")
EVERY = [*CAUSAL, *ENCODER_DECODER]
STARTING = ["byte-bpe-start", "byte-fallback", "wordpiece"]
PAIR = {"prompt": SOURCE, "completion": TARGET}
LONG = " ".join([SOURCE] * 3)


@pytest.fixture(scope="module")
def of_kind(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder, given = tokenizer_kinds.save(kind, tmp_path_factory.mktemp(kind)), languages(kind)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **given)
        opened = open_model(folder, parse(ModelOptions, given), weights=False)

        def examples(source, objective="sft", **values):
            options, wanted = parse(ReadingOptions, values), ObjectiveOptions(objective=objective)
            builder = example_builder_for(replace(opened, tokenizer=copy.deepcopy(opened.tokenizer)), options, wanted)
            return list(read_datasets([source], options, builder)[0].examples)

        return SimpleNamespace(
            folder=folder,
            tokenizer=tokenizer,
            examples=examples,
            model=models.reference(folder),
            lm=functools.cache(lambda: shardwise.load(folder, **given)),
            bare=lambda text: tokenizer.encode(text, add_special_tokens=False),
            start=tokenizer.encode("")[:1] if kind in STARTING else [],
            end=tokenizer.sep_token_id if kind == "wordpiece" else tokenizer.eos_token_id,
        )

    return make


@torch.no_grad()
def logprobs(model, ids, wanted, **inputs):
    """Of the tokens that the last positions predict."""
    logits = model(torch.tensor([ids]), **{name: torch.tensor([value]) for name, value in inputs.items()}).logits
    return logits[0, -len(wanted) :].log_softmax(-1)[range(len(wanted)), wanted].sum().item()


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_pair_and_its_score_have_one_start_token(of_kind, kind):
    own = of_kind(kind)
    for typed in ("", own.tokenizer.decode(own.start)):
        first = own.bare(typed + SOURCE) if typed else own.start + own.bare(SOURCE)
        whole = first + own.bare(f"{SOURCE} {TARGET}")[len(own.bare(SOURCE)) :]
        (example,) = own.examples([{"prompt": typed + SOURCE, "completion": f" {TARGET}"}])
        assert example.input_ids == [*whole, own.end]
        assert example.labels == [-100] * len(first) + example.input_ids[len(first) :]
        (score,) = own.lm().score([(typed + SOURCE, f" {TARGET}")])
        assert score.logprob == pytest.approx(logprobs(own.model, whole[:-1], whole[len(first) :]), abs=1e-3)


@pytest.mark.parametrize("kind", EVERY)
def test_a_prompt_is_the_tokenizers_own_with_no_second_start_token(of_kind, kind):
    own = of_kind(kind)
    wanted = own.tokenizer(SOURCE).input_ids
    assert own.examples([{"prompt": SOURCE}], "grpo")[0].input_ids == own.lm()._session.encode(SOURCE) == wanted
    if own.start:
        typed = own.tokenizer.decode(own.start) + SOURCE
        for ids in (own.examples([{"prompt": typed}], "grpo")[0].input_ids, own.lm()._session.encode(typed)):
            assert ids == own.tokenizer(typed).input_ids[1:]
        assert own.lm()._session.encode(own.start * 2) == own.start * 2


@pytest.mark.parametrize("kind", CAUSAL)
def test_every_block_and_window_of_a_text_has_one_start_token(of_kind, kind, tmp_path):
    own = of_kind(kind)
    for text in (LONG, own.tokenizer.decode(own.start) + LONG):
        ids, room = [token for token in own.bare(text) if token not in own.start], 12 - len(own.start)
        (tmp_path / "a.txt").write_text(text)
        for source, tokens in ((tmp_path / "a.txt", ids), ([{"text": text}], [*ids, own.end])):
            blocks = [own.start + tokens[at : at + room] for at in range(0, len(tokens), room)]
            found = [each.input_ids for each in own.examples(source, max_length=12)]
            assert found == [block for block in blocks if len(block) > 1]
        ids += own.tokenizer.encode("")[len(own.start) :]
        windows = [own.start + ids[at : at + room] for at in range(0, len(ids), room)]
        total = sum(logprobs(own.model, each[:-1], each[1:]) for each in windows if len(each) > 1)
        for stride in (None, 12):
            found = own.lm().perplexity(text, max_length=12, stride=stride)
            assert found.tokens == sum(len(each) - 1 for each in windows)
            assert found.loss == pytest.approx(-total / found.tokens, abs=1e-4)


@pytest.mark.parametrize("kind", ENCODER_DECODER)
@pytest.mark.parametrize(("length", "side"), [(None, "right"), (6, "right"), (6, "left")])
def test_an_input_and_its_target_are_framed_and_cut_as_the_tokenizer_does(of_kind, kind, length, side):
    own = of_kind(kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(own.folder, truncation_side=side, **languages(kind))
    wanted = tokenizer(SOURCE, text_target=TARGET, truncation=bool(length), max_length=length)
    opened, options = open_model(own.folder, ModelOptions(), tokenizer), ReadingOptions(max_length=length)
    rows = {"sft": PAIR, "dpo": {"prompt": SOURCE, "chosen": TARGET, "rejected": "zoo"}}
    for objective, row in rows.items():
        builder = example_builder_for(opened, options, ObjectiveOptions(objective=objective))
        (example,) = read_datasets([[row]], options, builder)[0].examples
        assert (example.input_ids, example.labels) == (wanted.input_ids, wanted.labels)


@pytest.mark.parametrize("kind", ENCODER_DECODER)
def test_both_halves_of_a_block_of_text_are_framed(of_kind, kind):
    own = of_kind(kind)
    source, target = own.tokenizer("").input_ids, own.tokenizer(text_target="").input_ids
    examples = own.examples([{"text": " ".join([TARGET] * 3)}], max_length=16)
    assert len(examples) > 1
    for example in examples:
        assert [token for token in example.input_ids if token in source] == source
        assert [token for token in example.labels if token in target] == target


@pytest.mark.parametrize("kind", EVERY)
def test_a_chat_is_its_templates_output_and_a_reply_is_a_target(of_kind, kind, tmp_path):
    own = of_kind(kind)
    template = "{% for each in messages %}{{ each.content }}" + own.tokenizer.decode(own.end) + "{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    turns = [{"role": "user", "content": SOURCE}, {"role": "assistant", "content": TARGET}]
    read = functools.partial(own.examples, [{"messages": turns}], chat_template=tmp_path / "chat.jinja")
    asked, whole = (
        own.tokenizer.apply_chat_template(each, chat_template=template)["input_ids"] for each in (turns[:1], turns)
    )
    if not own.tokenizer.is_fast:
        with pytest.raises(ShardwiseError, match=r"tokenizer\.json"):
            read()
    elif kind in CAUSAL:
        assert [(each.input_ids, each.labels) for each in read()] == [
            (whole, [-100] * len(asked) + whole[len(asked) :])
        ]
    else:
        assert [(each.input_ids, each.labels) for each in read()] == [
            (asked, own.tokenizer(text_target=TARGET).input_ids)
        ]


def lead_of(own, kind):
    """What transformers gives the decoder before a target's text."""
    labels = torch.tensor([own.tokenizer(text_target=TARGET).input_ids])
    text = own.tokenizer(text_target=TARGET, add_special_tokens=False).input_ids
    start = labels[0, -1].item() if kind.startswith("mbart") else own.model.config.decoder_start_token_id
    return [start, *labels[0].tolist()[: labels[0].tolist().index(text[0])]]


@pytest.mark.parametrize("kind", ENCODER_DECODER)
def test_a_continuation_is_scored_as_a_target(of_kind, kind):
    own = of_kind(kind)
    batch = own.tokenizer(SOURCE, text_target=TARGET)
    if kind in TRANSLATING:
        wanted = logprobs(own.model, batch.input_ids, batch.labels, labels=batch.labels)
    else:
        text = own.bare(TARGET)
        wanted = logprobs(own.model, batch.input_ids, text, decoder_input_ids=lead_of(own, kind) + text[:-1])
    assert own.lm().score([(SOURCE, TARGET)])[0].logprob == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("kind", ENCODER_DECODER)
def test_a_window_gives_the_encoder_and_the_decoder_their_own_tokens(of_kind, kind):
    own = of_kind(kind)
    ids = [*own.tokenizer(text_target=TARGET, add_special_tokens=False).input_ids, own.end]
    first = own.tokenizer.decode(ids[:1])
    source = own.tokenizer(first).input_ids if kind == "marian" else own.tokenizer("").input_ids
    if kind != "marian":
        source.insert(source.index(own.end), ids[0])
    wanted = logprobs(own.model, source, ids[1:], decoder_input_ids=lead_of(own, kind) + ids[1:-1])
    found = own.lm().perplexity(TARGET)
    assert (found.tokens, found.loss) == (len(ids) - 1, pytest.approx(-wanted / (len(ids) - 1), abs=1e-4))


def test_by_default_an_encoder_reads_half_of_each_window(of_kind):
    perplexity = functools.partial(of_kind("unigram").lm().perplexity, LONG, max_length=12)
    assert perplexity() == perplexity(stride=6) != perplexity(stride=12)


@pytest.mark.parametrize("kind", TRANSLATING)
def test_the_harness_scores_a_translation_as_score_does(of_kind, kind):
    harness = pytest.importorskip("shardwise.harness")
    own = of_kind(kind)
    lm = harness.ShardwiseLM(own.lm()._session)
    (found,) = lm.loglikelihood([SimpleNamespace(args=(SOURCE, TARGET))], disable_tqdm=True)
    assert found[0] == pytest.approx(own.lm().score([(SOURCE, TARGET)])[0].logprob, abs=1e-4)


def translated(model, tokenizer, **settings):
    inputs = tokenizer(SOURCE, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=5, min_new_tokens=5, **settings)[0].tolist()


@pytest.mark.parametrize("kind", LANGUAGES)
def test_generation_starts_from_the_targets_code(of_kind, kind):
    own, given = of_kind(kind), languages(kind)
    lead, search = lead_of(own, kind), {"max_new_tokens": 5, "min_new_tokens": 5, "logprobs": True}
    start = {"decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id": lead[-1]}
    wanted, plain = translated(own.model, own.tokenizer, **start), shardwise.load(own.folder)
    before = plain.generate(SOURCE, **search)
    for ((found,),) in (own.lm().generate(SOURCE, **search), plain.generate(SOURCE, **search, **given)):
        assert list(found.token_ids) == wanted[1:]
        total = logprobs(own.model, own.tokenizer(SOURCE).input_ids, wanted[1:], decoder_input_ids=wanted[:-1])
        assert sum(found.token_logprobs) == pytest.approx(total, abs=1e-3)
    assert plain.score([(SOURCE, TARGET)], **given) == own.lm().score([(SOURCE, TARGET)])
    assert plain.generate(SOURCE, **search)[0][0].token_ids == before[0][0].token_ids != wanted[1:]


@pytest.mark.parametrize(("kind", "rank"), [("nllb", 0), ("m2m100", 0), ("mbart", 2), ("mbart50", 0)])
def test_a_trained_model_keeps_its_languages(of_kind, kind, rank, tmp_path):
    own = of_kind(kind)
    job = {"model": own.folder, "data": [PAIR], "output_dir": tmp_path, "learning_rate": 0, "dropout": 0}
    run = shardwise.train(**job, **languages(kind), lora_rank=rank, max_steps=1)
    batch = own.tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")
    assert run.metrics[0]["loss"] == pytest.approx(own.model(**batch).loss.item(), abs=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert dict(tokenizer(SOURCE, text_target=TARGET)) == dict(own.tokenizer(SOURCE, text_target=TARGET))
    wanted, lead = translated(models.reference(tmp_path / "model"), tokenizer), lead_of(own, kind)
    assert wanted[: len(lead)] == lead
    for folder in [tmp_path / "model", *([tmp_path / "adapter"] if rank else [])]:
        ((found,),) = shardwise.load(folder).generate(SOURCE, max_new_tokens=5, min_new_tokens=5)
        assert list(found.token_ids) == wanted[1:]


@pytest.mark.parametrize("kind", ["mbart", "mbart50"])
def test_grpo_samples_and_learns_from_the_targets_code(of_kind, kind, tmp_path, monkeypatch):
    from shardwise.runtime import scoring

    own, sampled, read = of_kind(kind), [], []
    real, lead = scoring._encoder_decoder, lead_of(own, kind)

    def watched(examples, *rest):
        found = real(examples, *rest)
        if sampled and list(examples[0].labels) in sampled:
            read.extend(found[0]["decoder_input_ids"][:, : len(lead)].tolist())
        return found

    def reward(completion_ids, **_):
        sampled.extend(map(list, completion_ids))
        return list(map(float, range(len(completion_ids))))

    monkeypatch.setattr(scoring, "_encoder_decoder", watched)
    job = {"objective": "grpo", "reward_funcs": reward, "num_generations": 2, "max_completion_length": 4}
    shardwise.train(model=own.folder, data=[{"prompt": SOURCE}], output_dir=tmp_path, **job, **languages(kind))
    assert [ids[: len(lead) - 1] for ids in sampled] == [lead[1:]] * 2
    assert read == [lead] * 2


def test_the_commands_take_the_languages(of_kind, command, tmp_path):
    own, flags = of_kind("nllb"), ["--src-lang=deu_Latn", "--tgt-lang=fra_Latn", "--json"]
    (tmp_path / "a.jsonl").write_text(json.dumps(PAIR))
    batch = own.tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")
    _, shown, notes = command("data", tmp_path / "a.jsonl", "--model", own.folder, *flags)
    assert json.loads(shown) == {name: batch[name][0].tolist() for name in ("input_ids", "labels")}
    assert "-lang" not in notes
    loss = json.loads(command("eval", own.folder, "--data", tmp_path / "a.jsonl", *flags)[1])["loss"]
    assert loss == pytest.approx(own.model(**batch).loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("nllb", {"tgt_lang": "fr"}, "Give one of fra_Latn"),
        ("m2m100", {"src_lang": "french"}, "not a language"),
        ("m2m100", {}, "Give it with --tgt-lang"),
        ("marian", {"tgt_lang": "fr"}, "at the start of each prompt"),
        ("byte-bpe", {"src_lang": "en"}, "Leave it out"),
    ],
)
def test_a_language_that_cannot_be_used_is_refused(of_kind, kind, given, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(of_kind(kind).folder, **given).score([(SOURCE, TARGET)])


@pytest.mark.parametrize("kind", ["nllb", "m2m100", "mbart50"])
def test_generation_says_once_that_no_target_language_is_set(of_kind, kind, caplog):
    lm = shardwise.load(of_kind(kind).folder)
    lm.generate(SOURCE, max_new_tokens=2, **languages(kind))
    assert "--tgt-lang" not in caplog.text
    for _ in range(2):
        lm.generate(SOURCE, max_new_tokens=2)
    assert caplog.text.count("--tgt-lang") == 1


def test_a_callers_tokenizer_keeps_its_languages(of_kind):
    own = of_kind("mbart50")
    lm = shardwise.load(own.folder, tokenizer=own.tokenizer, src_lang="ja_XX", tgt_lang="ko_KR")
    assert (lm.tokenizer.tgt_lang, own.tokenizer.src_lang, own.tokenizer.tgt_lang) == ("ko_KR", "de_DE", "fr_XX")
