"""A reply is divided into reasoning, answer and tool calls, in the form that its template shows."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.data.chat.template import Template
from shardwise.data.readers.rows import BadRow, Chat, Message, ToolCall
from shardwise.data.tokens import Messages
from shardwise.options.data import TemplateOptions
from shardwise.tasks.generation import calls as reading
from shardwise.tasks.generation.reply import ReplyParser
from shardwise.tasks.generation.text import Transcript
from tests.support.prompts import encode_prompt
from tests.support.replies import ENDS, TEMPLATES, expecting, form_of, parsed, tokenizer_for, trl_tokenizer

_TYPES = {"code": "string", "count": "integer", "deep": "object", "on": "boolean", "zip": "string"}
_PROPERTIES = {key: {"type": kind, "description": "?"} for key, kind in _TYPES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": parameters}}
    for name, parameters in [
        ("run", {"type": "object", "properties": _PROPERTIES, "required": ["code"]}),
        ("get-time", {"type": "object", "properties": {}, "required": []}),
    ]
]
ARGUMENTS = {"code": '  if a < b: say("é}")\n', "count": -3, "deep": {"x": [1.5, "y"]}, "on": True, "zip": "02134"}
RUN, TIME = ToolCall("run", ARGUMENTS, "call_1"), ToolCall("get-time", {}, "call_2")
REPLIES = [
    Message("assistant", "It is 42.\n\nReally.", False),
    Message("assistant", "42", False, "Perhaps\n\n17"),
    Message("assistant", "", False, "", (RUN,)),
    Message("assistant", "", False, "I need the time.", (TIME,)),
    Message("assistant", "Let me see.", False, "Both.", (RUN, TIME, RUN)),
]
QUICK = ["qwen2_5", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "gptoss", "deepseekv3_v5"]
QUICK += ["deepseekv4_1_flash", "glm4moe"]
FAMILIES = ("qwen", "llama3_", "mistral_large", "mistral_medium", "gemma4", "gptoss", "deepseek", "glm", "nemotron")
OTHERS = sorted({path.stem for path in TEMPLATES.glob("*.jinja") if path.stem.startswith(FAMILIES)} - {*QUICK})
# These two are model-written. The first has the marks of Kimi K2, and the second has marks of its own.
KIMI = (
    "{{ tools | tojson }}{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.tool_call_id %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
OWN = (
    "{{ tools | tojson }}{% for m in messages %}### {{ m.role }}:\n"
    "{% if m.reasoning %}<plan>{{ m.reasoning }}</plan>\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}\nACTION {{ c.function.name }} WITH {{ c.function.arguments | tojson }};"
    "{% endfor %}<eos>\n{% endfor %}{% if add_generation_prompt %}### assistant:\n{% endif %}"
)


def round_trips(tokenizer):
    """Yields what was parsed and what was rendered, for each reply that the template can render."""
    template, form = Template(tokenizer, TemplateOptions()), form_of(tokenizer)
    question, variables = Message("user", "What now?", False), {"enable_thinking": True, "thinking": True}
    header = template.apply(Chat([question], TOOLS, variables), generation_prompt=True).partition("What now?")[2]
    for marks in (form.reasoning.opening, form.reasoning.closing) if form.reasoning else ():
        header = header.partition(marks)[0]
    for reply in REPLIES:
        try:
            text = template.apply(template.adapted(Chat([question, reply], TOOLS, variables)), generation_prompt=False)
        except BadRow:
            continue
        text = text.partition("What now?")[2].removeprefix(header)
        text = re.split("|".join(map(re.escape, ENDS)), text)[0]
        if text.count("<think>") > text.count("</think>"):
            continue  # some templates for training open the reasoning of a reply that has none
        # Some templates begin a reply with a mark that their prompt has already.
        prompt = re.match(r"(?:\s*</think>\s*)?", text)[0]
        ids = tokenizer.encode(text.removeprefix(prompt), add_special_tokens=False)
        reasoning, answer = (part if part in text else "" for part in (reply.reasoning, reply.content))
        shown = len(re.findall(r"run\b|get-time", text))
        for every in (1, 3, len(ids) + 1):
            found = parsed(expecting(tokenizer, form, header + prompt, TOOLS), ids, every=every)
            if reply.reasoning and not reasoning:
                found = (
                    found[0],
                    found[1].lstrip(),
                    found[2],
                )  # a template may drop reasoning, and keep the gap after it
            yield found, (reasoning, answer, [(call.name, call.arguments) for call in reply.calls[:shown]])


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_rendered_reply_parses_back_to_itself(name):
    for found, rendered in round_trips(trl_tokenizer(name)):
        assert found == rendered


@pytest.mark.parametrize("marks", ["special", "added", "text"])
@pytest.mark.parametrize("template", [KIMI, OWN, (TEMPLATES / "qwen3.jinja").read_text()], ids=["kimi", "own", "qwen3"])
def test_marks_count_however_they_are_tokenized(template, marks):
    pairs = list(round_trips(tokenizer_for(template, marks)))
    assert [found for found, _ in pairs] == [rendered for _, rendered in pairs]
    assert pairs[-1][0] == ("Both.", "Let me see.", [("run", ARGUMENTS), ("get-time", {}), ("run", ARGUMENTS)])


@pytest.fixture(scope="module")
def qwen():
    tokenizer = trl_tokenizer("qwen3", "added")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    return tokenizer, form_of(tokenizer)


def read(model, text, prompt="", tools=TOOLS, stop=()):
    tokenizer, form = model
    return parsed(
        expecting(tokenizer, form, prompt, tools, prompt[-1:].isalpha()),
        tokenizer.encode(text, add_special_tokens=False),
        stop,
    )


HEADER = "<|im_start|>user\nUse <think><|im_end|>\n<|im_start|>assistant\n"
CALL = '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "answer"),
    [
        ("", " Say <think>a</think>\n", "", " Say <think>a</think>\n"),
        ("<think>\n", "17\n</think>\n\n42", "17", "42"),
        ("<think>\n\n</think>\n\n", " 42", "", " 42"),
        ("<think>\nPerhaps", " 17</think>42", " 17", "42"),
        ("<think>\n17\n</think>\n\nIt is", " 42", "", " 42"),
        ("It is", " 42", "", " 42"),
        ("", "<think>\ncut at </thi", "cut at </thi", ""),
        ("", "<thi", "", "<thi"),
        ("", f"<think>{CALL}</think>No.", CALL, "No."),
    ],
)
def test_a_reply_begins_where_its_prompt_ends_and_may_be_cut(qwen, prompt, text, reasoning, answer):
    assert read(qwen, text, HEADER + prompt) == (reasoning, answer, [])


@pytest.mark.parametrize(
    "text",
    [
        f"Look.\n{CALL[:-4]}",
        "<tool_call>not JSON</tool_call>",
        CALL.replace("{}", '{"a": NaN}'),
        CALL.replace("{}", '{"a": 1e999}'),
        CALL.replace("{}", '{"a": "\\ud800"}'),
        CALL.replace("{}", "[1]"),
        CALL.replace("{}", "[" * 1500 + "]" * 1500),
    ],
    ids=range(7),
)
def test_text_that_does_not_parse_is_the_answer(qwen, text):
    assert read(qwen, text) == ("", text, [])
    assert read(qwen, f"{CALL}\n{text}") == ("", f"\n{text}", [("get-time", {})])


def test_calls_are_text_in_a_chat_without_tools(qwen):
    assert read(qwen, CALL, tools=()) == ("", CALL, [])


def test_json_without_a_mark_is_a_call_only_if_it_names_a_tool():
    tokenizer = trl_tokenizer("llama3_1")
    llama = tokenizer, form_of(tokenizer)
    assert read(llama, '{"parameters": {}, "name": "get-time"}') == ("", "", [("get-time", {})])
    for text in ('{"name": "Ada"}', '{"a": 1} is a dict', 'Write {"name": "get-time", "parameters": {}}'):
        assert read(llama, text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "true", "true"),
        ({"$ref": "#/$defs/list"}, "['a', 1]", ["a", 1]),
        ({"enum": ["1", "2"]}, "1", "1"),
        (True, "1 2", "1 2"),
        ({"type": "string"}, "a </parameter> b\n", "a </parameter> b\n"),
    ],
)
def test_an_argument_without_quotes_is_typed_by_the_schema(schema, text, value):
    tokenizer, parameters = (
        trl_tokenizer("qwen3_coder"),
        {"properties": {"x": schema}, "$defs": {"list": {"type": "array"}}},
    )
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert read((tokenizer, form_of(tokenizer)), reply, tools=tools)[2] == [("f", {"x": value})]


def test_a_response_template_gives_marks_that_the_chat_template_does_not_show():
    tokenizer = trl_tokenizer("smollm2")
    call = {"open_pattern": r"@(?P<name>\w+)\{", "close": "}", "content": "kv-lines", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    found = read((tokenizer, form_of(tokenizer)), "((Hm.)) Mail a@b. @run{count: 3\nzip: 4} @run{cut")
    assert found == ("Hm.", "Mail a@b. @run{cut", [("run", {"count": 3, "zip": "4"})])


def test_stop_strings_bind_only_the_answer(qwen):
    tokenizer, form = qwen
    ids = tokenizer.encode("<think>a\n\nb</think>\n\n42\n\nmore")
    assert parsed(expecting(tokenizer, form), ids, ["\n\n"]) == ("a\n\nb", "42", [])
    parser = ReplyParser(expecting(tokenizer, form), [], ["\n\n"])
    first = next(count for count in range(1, len(ids)) if parser.reaches_stop(ids[:count]))
    assert tokenizer.decode(ids[first:]) == "more"
    assert read(qwen, CALL, stop=["time"]) == ("", "", [("get-time", {})])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["a", " ", "\n", "é", "<", "</think>", "<tool_call>", "<|im_start|>", "{"])), st.booleans()
)
def test_a_plain_reply_is_the_text_of_its_tokens(qwen, pieces, stops):
    (tokenizer, form), stop = qwen, ["\n\n"] if stops else []
    ids = tokenizer.encode("".join(pieces))
    assert parsed(expecting(tokenizer, form), ids, stop) == ("", Transcript(tokenizer, [], stop).finish(ids), [])


def test_little_is_held_back_or_read_twice(qwen, monkeypatch):
    (tokenizer, form), scanned, literals = qwen, [], []
    scan, literal = ReplyParser._scan, reading._literal
    monkeypatch.setattr(
        ReplyParser, "_scan", lambda *given, **named: (scanned.append(len(given[1])), scan(*given, **named))
    )
    monkeypatch.setattr(reading, "_literal", lambda *given: (literals.append(1), literal(*given))[1])
    text = "<think>a" + " " * 1000 + "</think>b" + "\n" * 1000 + '<tool_call>{"a": [' * 200
    read((tokenizer, form), text)
    assert sum(scanned) < 20 * len(text)
    assert len(literals) <= 8


HISTORY = [
    {"role": "user", "content": "What now?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "I should run it.",
        "tool_calls": [
            {"id": "call_abc-1", "type": "function", "function": {"name": "run", "arguments": '{"code": "ls"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "call_abc-1", "content": "notes.txt"},
]


def rendered(tokenizer, messages, tools=TOOLS):
    return tokenizer.decode(encode_prompt(tokenizer, Messages(messages, {"tools": tools})))


@pytest.mark.parametrize("name", ["gptoss", "llama3_1", "qwen3_5_think"])
def test_a_history_that_the_template_refuses_is_rearranged(name):
    calls = [{"type": "tool_use", "id": key, "name": "run", "input": {"code": key}} for key in ("first", "second")]
    results = [{"type": "tool_result", "tool_use_id": key, "content": key.upper()} for key in ("second", "first")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "What now?"},
        {"role": "assistant", "reasoning": "Both.", "content": [{"type": "text", "text": "Wait."}, *calls]},
        {"role": "user", "content": results},
    ]
    text = rendered(trl_tokenizer(name), messages, [{"name": "run"}])
    order = "first.*second.*FIRST" if name == "qwen3_5_think" else "first.*FIRST.*second"
    assert re.search(f"Be brief.*Be kind.*What now.*{order}.*SECOND", text, re.DOTALL)
    assert name == "llama3_1" or re.search("Both.*Wait", text, re.DOTALL)


@pytest.mark.parametrize("name", QUICK)
def test_a_clients_history_renders_with_its_call_and_result(name):
    text = rendered(trl_tokenizer(name), HISTORY).partition("What now?")[2]
    assert re.search(r"run.*code\W.{0,40}\bls\b.*notes\.txt", text, re.DOTALL)
    assert '\\"code' not in text
    assert "None" not in text
    assert ("I should run it." in text) == (name not in ("qwen2_5", "llama3_1"))


def test_ids_take_the_form_that_the_model_knows():
    assert rendered(tokenizer_for(KIMI), HISTORY).count("functions.run:0") == 2
    mistral = tokenizer_for(KIMI.replace("<|tool_call_begin|>", "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]"))
    assert len(re.findall(r"\b000000000\b", rendered(mistral, HISTORY))) == 2


def test_a_call_with_no_name_stays_in_the_answer():
    tokenizer, text = trl_tokenizer("qwen3"), '<tool_call>\n{"name": "", "arguments": {}}\n</tool_call>'
    expected = expecting(tokenizer, form_of(tokenizer), tools=[{"function": {"name": "f"}}])
    assert parsed(expected, tokenizer.encode(text, add_special_tokens=False)) == ("", text, [])
