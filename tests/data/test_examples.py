import json
from collections import Counter

import pytest
import transformers

from shardwise import ShardwiseError
from shardwise.data.mixing import Mixture, shuffled
from tests.support import models
from tests.support.prompts import encode_prompt
from tests.tasks.generation.test_text import llama_tokenizer


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]}


def with_template(template, tokenizer=None):
    tokenizer = tokenizer or models.byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def test_plain_text_is_cut_into_blocks_and_a_short_one_still_counts(read, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij")
    assert read(tmp_path / "a.txt", max_length=4).shown == ["{abcd}", "{efgh}", "{ij}"]
    assert read(tmp_path / "a.txt").shown == ["{abcdefghij}"]
    assert read(tmp_path / "a.txt", encoder_decoder=True).shown == [("abcde", "fghij")]


def test_each_form_of_row(read):
    rows = [
        {"prompt": "2+2=", "completion": "4", "system": None},
        {"instruction": "Add", "input": "2 2", "output": "4"},
        {"instruction": "Add", "input": None, "output": 4},
        chat("s:Be brief", "a:Welcome", "u:Hi", "a:One", "a:Two", "u:Unanswered"),
        {
            "messages": json.dumps(
                [
                    {
                        "role": "Assistant",
                        "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
                    }
                ]
            )
        },
        {"prompt": chat("u:a", "a:b", "u:c")["messages"], "completion": chat("a:d")["messages"]},
        {"input_ids": [0, 66, 67, 68], "labels": [-100, -100, 67, 68], "attention_mask": [0, 1, 1, 1]},
    ]
    assert read(rows).shown == [
        "2+2={4$}",
        "<|prompter|>Add\n\n2 2$<|assistant|>{4$}",
        "<|prompter|>Add$<|assistant|>{4$}",
        "<|system|>Be "
        "brief$<|assistant|>{Welcome$}<|prompter|>Hi$<|assistant|>{One$}<|assistant|>{Two$}<|prompter|>Unanswered$",
        "<|assistant|>{ab$}",
        "<|prompter|>a$<|assistant|>b$<|prompter|>c$<|assistant|>{d$}",
        "a{bc}",
    ]


def test_an_encoder_decoder_model_gets_an_example_for_each_reply(read):
    assert read([chat("u:a", "a:b", "u:c", "a:d")], encoder_decoder=True).shown == [
        ("<|prompter|>a<|endoftext|><|assistant|>", "b<|endoftext|>"),
        (
            "<|prompter|>a<|endoftext|><|assistant|>b<|endoftext|><|prompter|>c<|endoftext|><|assistant|>",
            "d<|endoftext|>",
        ),
    ]


def test_truncation_is_counted_and_refused_if_nothing_is_left(read):
    rows = [
        {"prompt": "a" * 20, "completion": "b"},
        {"prompt": "a", "completion": "b" * 20},
        chat("u:no reply"),
    ]
    found = read(rows, max_length=5)
    assert (found.shown, found.tally.cut) == (["a{bbbb}"], 1)
    assert found.tally.dropped == {"truncation leaves no target": 1, "no reply or text to learn": 1}
    with pytest.raises(ShardwiseError, match="--max-length"):
        read(rows[:1], max_length=5)


def test_a_special_tokens_spelling_in_a_message_stays_text(read):
    tokenizer, row = models.byte_tokenizer(), chat("u:a<|endoftext|><|assistant|>b", "a:<|prompter|>")
    (example,) = read([row], tokenizer).examples
    special = [tokenizer.decode(token) for token in example.input_ids if token in tokenizer.added_tokens_decoder]
    assert special == ["<|prompter|>", "<|endoftext|>", "<|assistant|>", "<|endoftext|>"]
    assert tokenizer.decode(example.input_ids).startswith("<|prompter|>a<|endoftext|><|assistant|>b<|endoftext|>")
    prompt = encode_prompt(tokenizer, row["messages"][:1])
    assert example.input_ids[: len(prompt)] == prompt


@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"]
)
def test_there_is_one_start_token_in_training_and_in_chat(read, template):
    tokenizer = with_template(template, llama_tokenizer())
    tokenizer.add_bos_token = True
    (example,) = read([chat("u:a", "a:b")], tokenizer).examples
    prompt = encode_prompt(tokenizer, chat("u:a")["messages"])
    assert example.input_ids[0] == tokenizer.bos_token_id not in example.input_ids[1:]
    assert example.input_ids[: len(prompt)] == prompt


def test_labels_cover_the_replies_when_the_last_turn_is_rendered_differently(read, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ '(think)' if loop.last and m.role == 'assistant' }}"
        "{{ m.content | trim }}.{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    found = read([chat("u:b", "a: b ", "u:user", "a:think")], chat_template=tmp_path / "t.jinja")
    assert found.shown == [
        "[user]b.[assistant]{(think)b$}.",
        "[user]b.[assistant]b.[user]user.[assistant]{(think)think$}.",
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
            "no place for a system message",
        ),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_a_template_that_loses_text_is_refused(read, template, message):
    with pytest.raises(ShardwiseError, match=message):
        read([chat("s:a", "a:<t>b</t>c", "a:d")], with_template(template))


@pytest.mark.hub
def test_a_real_template_gives_transformers_ids(read):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    row = chat("s:Be brief", "u:Hi", "a:Hello there", "u:Again", "a:Hello")
    found = read([row], tokenizer)
    assert found.examples[0].input_ids == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert found.shown[0].endswith(
        "assistant\n{Hello there<|im_end|>}\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n"
        "{Hello<|im_end|>}\n"
    )


@pytest.mark.hub
def test_characters_that_the_tokenizer_loses_are_reported(read, caplog):
    read(
        [{"prompt": "code", "completion": "{x}"}],
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        encoder_decoder=True,
    )
    assert "characters: '{', '}'" in caplog.text


def oasst_tree(name, lang="en"):
    def reply(text, **fields):
        return {"role": "assistant", "text": text, **fields}

    follow_up = {"role": "prompter", "text": "more", "replies": [reply("deep")]}
    replies = [
        reply("second", rank=2),
        reply("deleted", rank=0, deleted=True),
        reply("rejected", review_result=False),
        reply("best", rank=1, replies=[follow_up, {"role": "prompter", "text": "unanswered"}]),
        reply("third", rank=3),
    ]
    return {
        "message_tree_id": name,
        "prompt": {"role": "prompter", "text": name, "lang": lang, "replies": replies},
    }


def test_open_assistant_paths_follow_the_best_replies(read):
    assert read([oasst_tree("q"), oasst_tree("r", "de")], oasst_top_k=2, oasst_lang="en,fr").shown == [
        "<|prompter|>q$<|assistant|>{best$}<|prompter|>more$<|assistant|>{deep$}",
        "<|prompter|>q$<|assistant|>{second$}",
    ]


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_shuffling_is_a_permutation(count):
    order = [shuffled(index, count, "key") for index in range(count)]
    assert sorted(order) == list(range(count))
    assert count < 17 or order != [shuffled(index, count, "other") for index in range(count)]


def numbered(read, first, count):
    return read([{"input_ids": [0, first + at]} for at in range(count)])


def test_an_epoch_uses_each_example_once_and_ends_with_a_short_step(read):
    mixture = Mixture([numbered(read, 0, 7), numbered(read, 7, 3)], (), batch_size=4, seed=0)
    steps = [[example.input_ids[1] for _, example in mixture.batch(step)] for step in range(6)]
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    first, second = ([token for step in epoch for token in step] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_very_small_source_gets_its_weight(read):
    mixture = Mixture(
        [numbered(read, 0, 1), numbered(read, 100, 50), numbered(read, 200, 9)],
        (3, 1, 2),
        batch_size=6,
        seed=0,
    )
    tokens = [example.input_ids[1] for step in range(10) for _, example in mixture.batch(step)]
    assert Counter(token // 100 for token in tokens) == {0: 30, 1: 10, 2: 20}
    assert len(set(tokens)) == 1 + 10 + 9


def test_the_command_shows_examples_and_counts(command, checkpoint, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "[b]a", "completion": "b"}\n{"text": ""}\n')
    status, output, _ = command("data", tmp_path / "a.jsonl", "--model", checkpoint("gpt2"))
    assert status == 0
    assert "[b]a[[b<|endoftext|>]]" in output
    assert "2 rows read, 1 used, 1 dropped" in output
    line = json.loads(command("data", tmp_path / "a.jsonl", "--model", checkpoint("gpt2"), "--json")[1])
    assert line == {"input_ids": [60, 67, 62, 66, 67, 1], "labels": [-100, -100, -100, -100, 67, 1]}
