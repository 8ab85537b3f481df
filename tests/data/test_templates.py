"""Chats with several turns, tools and reasoning, under the real templates that TRL ships."""

import copy
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.options.generation import GenerationOptions
from tests.support import models

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WITH_TRAINING_FORM = sorted(path.name.removesuffix("_training.jinja") for path in TEMPLATES.glob("*_training.jinja"))
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tides",
            "description": "High water.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}},
        },
    }
]
CALL = {"id": "123456789", "type": "function", "function": {"name": "tides", "arguments": {"port": "PORT"}}}


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


ROWS = {
    "turns": {
        "messages": [turn("user", "ASK1"), turn("assistant", "SAY1"), turn("user", "ASK2"), turn("assistant", "SAY2")]
    },
    "reasoning": {
        "messages": [turn("user", "ASK1"), turn("assistant", "SAY1", reasoning_content="THINK1", thinking="THINK1")]
    },
    "tools": {
        "messages": [
            turn("user", "ASK1"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "RESULT", name="tides", tool_call_id="123456789"),
            turn("assistant", "SAY1"),
        ],
        "tools": TOOLS,
    },
}
WRITTEN = {"turns": ["SAY1", "SAY2"], "reasoning": ["THINK1", "SAY1"], "tools": ["PORT", "SAY1"]}


def tokenizer_for(name):
    tokenizer, source = copy.deepcopy(models.byte_tokenizer()), (TEMPLATES / f"{name}.jinja").read_text()
    special = re.findall(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]", source)  # noqa: RUF001
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.bos_token, tokenizer.chat_template = "<pad>", source
    return tokenizer


def supervised(read, name, row):
    tokenizer = tokenizer_for(name)
    examples = read([row], tokenizer, max_length=8000).examples
    return "".join(tokenizer.decode([label for label in each.labels if label != -100]) for each in examples)


def marked_by_trl(name, row):
    tokenizer = tokenizer_for(f"{name}_training")
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in row["messages"]]
    found = tokenizer.apply_chat_template(
        parts if name.startswith(("llava", "idefics", "smolvlm")) else row["messages"],
        tools=row.get("tools"),
        return_assistant_tokens_mask=True,
    )
    return tokenizer.decode(
        [token for token, on in zip(found["input_ids"], found["assistant_masks"], strict=True) if on]
    )


def assert_supervised_as_marked(read, name, kind):
    """Their training forms also mark headers and line ends, which generation supplies or never reaches."""
    try:
        found = supervised(read, name, ROWS[kind])
    except ShardwiseError as refusal:
        assert kind != "turns" and re.search("has no place for|template refuses it", str(refusal))
        return
    assert all(found.count(text) == 1 for text in WRITTEN[kind]), found
    assert not re.search("ASK|RESULT|High water", found), found
    marked = marked_by_trl(name, ROWS[kind])
    assert all(found.count(text) >= marked.count(text) for text in WRITTEN[kind])
    assert found.rstrip().endswith(">") and found.rstrip()[-4:] in marked + models.byte_tokenizer().eos_token


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name in ("qwen3", "gptoss", "llama3_1", "qwen2_5", "gemma3") else pytest.mark.slow
        )
        for name in WITH_TRAINING_FORM
    ],
)
def test_loss_falls_on_what_the_model_writes(read, name, kind):
    assert_supervised_as_marked(read, name, kind)


def test_a_channel_header_and_a_calls_own_end_token_are_learned(read):
    found = supervised(read, "gptoss", ROWS["tools"])
    assert "<|call|>" in found and found.endswith("<|channel|>final<|message|>SAY1<|return|>")


def test_generation_renders_a_chat_as_training_does(read, checkpoint):
    tokenizer, row = tokenizer_for("qwen3"), ROWS["tools"]
    *_, example = read([row], tokenizer, max_length=8000).examples
    session = shardwise.load(checkpoint("gpt2"), tokenizer=tokenizer)._session
    prompt = session.encode(row["messages"][:-1], 8000, session.settings(GenerationOptions(tools=TOOLS)))
    assert (
        prompt == list(example.input_ids[: len(prompt)])
        and example.labels[len(prompt) - 1 : len(prompt) + 1].count(-100) == 1
    )


def test_a_run_that_prints_the_date_resumes_on_another_day(checkpoint, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ strftime_now('%f') }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    job = {
        "model": checkpoint("gpt2"),
        "data": [ROWS["turns"]],
        "chat_template": tmp_path / "t.jinja",
        "output_dir": tmp_path / "run",
    }
    shardwise.train(**job, max_steps=1)
    assert shardwise.train(**job, max_steps=2, resume=True).metrics[-1]["step"] == 2


def test_a_result_may_be_a_part_of_the_users_message(read):
    messages = copy.deepcopy(ROWS["tools"]["messages"])
    messages[2] = turn("user", [{"type": "tool_result", "tool_use_id": "123456789", "content": "RESULT"}])
    rows = ROWS["tools"], ROWS["tools"] | {"messages": messages}
    usual, as_part = (list(read([row], tokenizer_for("qwen3"), max_length=8000).examples) for row in rows)
    assert as_part == usual
