"""Every way to generate gives a chat's reasoning, answer and tool calls apart."""

import io
import json
from itertools import pairwise

import pytest
import torch
import transformers

import shardwise
from shardwise.data.tokens import Messages
from shardwise.errors import ShardwiseError
from tests.support.replies import TEMPLATES, tokenizer_for

pytestmark = pytest.mark.steps_only

OPENED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
CHANNELS = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content.split('<channel|>')[-1] }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
ASKED = [{"role": "user", "content": "Six sevens?"}]
UNIT = {"type": "object", "properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
TOOLS = [{"name": "now", "parameters": {}}, {"name": "heat", "parameters": UNIT}]


def saying(folder, template, *pieces, special=()):
    """Saves a model that is wired so that each piece, which is one token, leads to the next."""
    tokenizer = tokenizer_for(template, "text")
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens([each for each in pieces if len(each) > 1 and each not in special])
    shape = {"hidden_size": 288, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        weight.data *= "norm" in name
    model.model.embed_tokens.weight.data[:, : len(tokenizer)] = torch.eye(len(tokenizer))
    for before, after in pairwise(tokenizer.encode("".join([*pieces, "<eos>"]))):
        model.lm_head.weight.data[after, before] = 2
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return saying(tmp_path_factory.mktemp("thinker"), OPENED, "\n", "17", "\n\n", "no", "</think>", "42")


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    pieces = ["\n", "So.", "<tool_call>", '{"name": "now", "arguments": {}}', "</tool_call>"]
    template = (TEMPLATES / "qwen2_5.jinja").read_text().replace("<|im_end|>", "<eos>")
    return saying(tmp_path_factory.mktemp("caller"), template, *pieces)


def test_special_tokens_keep_the_reasoning_apart(tmp_path):
    pieces = ["\n", "<|channel>", "thought\n", "perhaps 17", "<channel|>", "42"]
    lm = shardwise.load(saying(tmp_path, CHANNELS, *pieces, special=["<|channel>", "<channel|>"]))
    ((found,),) = lm.generate([ASKED])
    assert (found.reasoning, found.text, found.tool_calls) == ("perhaps 17", "42", [])
    assert [(piece, piece.reasoning) for piece in lm.stream(ASKED)] == [("", "perhaps 17"), ("42", None)]
    ((plain,),) = lm.generate(["\n"])
    assert (plain.reasoning, plain.text, plain.tool_calls) == (None, "thought\nperhaps 1742", None)


@pytest.mark.parametrize(
    "options", [{"json_schema": {"type": "integer"}}, {"stop": ["no"]}, {"stop": ["no"], "num_beams": 2}]
)
def test_a_schema_and_stop_strings_bind_the_answer_after_an_open_think_block(thinker, options):
    ((found,),) = shardwise.load(thinker).generate([ASKED], max_new_tokens=8, **options)
    assert (found.reasoning, found.text, found.reasoning_tokens) == ("17\n\nno", "42", 4)


def test_a_reply_says_what_ended_it(thinker):
    lm = shardwise.load(thinker)
    ((cut,),), ((stopped,),) = lm.generate([ASKED], max_new_tokens=3), lm.generate([ASKED], stop=["2"])
    assert (cut.reasoning, cut.text, cut.finish_reason) == ("17\n\nno", "", "length")
    assert (stopped.text, stopped.stop_string) == ("4", "2")


def test_the_harness_stops_only_in_the_answer(thinker):
    from lm_eval.api.instance import Instance

    from shardwise.harness import ShardwiseLM

    asked = [
        Instance("generate_until", {}, ("Six?\n", {"until": ["\n\n"], "max_gen_toks": most}), 0) for most in (9, 3)
    ]
    assert ShardwiseLM(pretrained=thinker, think_end_token="</think>").generate_until(asked) == ["42", "17"]


def test_tool_choice_decides_the_calls(caller):
    lm = shardwise.load(caller)

    def reply(**options):
        ((found,),) = lm.generate([Messages(ASKED, {"tools": TOOLS})], max_new_tokens=90, **options)
        return found

    assert (reply().text, reply().tool_calls) == ("So.", [{"name": "now", "arguments": {}}])
    assert list(lm.stream(ASKED, tools=TOOLS))[-1].tool_calls == reply().tool_calls
    forced = reply(tool_choice="heat")
    assert (forced.text, forced.tool_calls) == ("", [{"name": "heat", "arguments": {"unit": "c"}}])
    assert len(reply(tool_choice="required", parallel_tool_calls=False).tool_calls) == 1
    assert reply(tool_choice="heat", speculate="lookup").token_ids == forced.token_ids
    rows = [{"messages": ASKED, "tools": TOOLS, "tool_choice": choice} for choice in ("heat", "auto")]
    assert [each.text for (each,) in lm.generate(rows, max_new_tokens=90)] == ["", "So."]
    none = reply(tool_choice="none")
    assert (none.text[:3], "<tool_call>" in none.text, none.tool_calls) == ("So.", False, [])
    with pytest.raises(ShardwiseError, match=r"tool_choice is 'heta'.*heat"):
        reply(tool_choice="heta")
    with pytest.raises(ShardwiseError, match="no such tool"):
        lm.generate([ASKED], tool_choice="required")
    with pytest.raises(ShardwiseError, match="--tool-choice has no effect without --chat"):
        lm.generate(["a"], tool_choice="required")
    with pytest.raises(ShardwiseError, match="The tools cannot be bound, for tool_choice"):
        lm.generate([ASKED], tools=[{"name": "f", "parameters": {"type": "thing"}}], tool_choice="f")


def test_tool_choice_is_refused_if_the_template_shows_no_call(thinker):
    with pytest.raises(ShardwiseError, match="tool_choice cannot be enforced"):
        shardwise.load(thinker).generate([Messages(ASKED, {"tools": TOOLS})], tool_choice="required")


def test_chat_shows_the_reasoning_apart_and_keeps_it(thinker, command, monkeypatch):
    from shardwise.api.session import Session

    prompts, stream = [], Session.stream
    monkeypatch.setattr(Session, "stream", lambda session, request: prompts.append(request) or stream(session, request))
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    status, output, errors = command("chat", thinker)
    assert (status, output, errors.count("(Reasoning) 17\n\nno\n")) == (0, "42\n42\n", 2)
    assert "<think>17\n\nno</think>42<eos>" in prompts[1].expected.tokenizer.decode(prompts[1].prompt)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    assert json.loads(command("chat", thinker, "--json")[1]) == {"message": "a", "reply": "42", "reasoning": "17\n\nno"}


def test_a_reward_gets_the_reply_as_a_message(thinker, tmp_path):
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [0.0] * len(completions)

    options = {"objective": "grpo", "num_generations": 2, "max_completion_length": 8, "max_steps": 1, "batch_size": 1}
    shardwise.train(model=thinker, data=[{"prompt": ASKED}], output_dir=tmp_path, reward_funcs=[reward], **options)
    assert seen == [[{"role": "assistant", "content": "42", "reasoning_content": "17\n\nno"}]] * 2
