"""Each protocol, driven by its maker's library, gives the answers of `generate`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise
from tests.support import models
from tests.support.serving import HELLO, NAME, chat_model, serving

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "description": "Gives the weather."}


def by_chat(server, stream, messages=HELLO, **options):
    create = server.openai.chat.completions
    if not stream:
        return create.create(model=NAME, messages=messages, **options)
    with create.stream(model=NAME, messages=messages, stream_options={"include_usage": True}, **options) as events:
        return events.until_done().current_completion_snapshot


def by_responses(server, stream, messages=HELLO, **options):
    if not stream:
        return server.openai.responses.create(model=NAME, input=messages, **options)
    with server.openai.responses.stream(model=NAME, input=messages, **options) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (
        "".join(each.delta for each in seen if each.type == "response.output_text.delta")
        == seen[-1].response.output_text
    )
    return seen[-1].response


def by_messages(server, stream, messages=HELLO, **options):
    if not stream:
        return server.anthropic.messages.create(model=NAME, messages=messages, **options)
    with server.anthropic.messages.stream(model=NAME, messages=messages, **options) as events:
        return events.get_final_message()


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_every_protocol_gives_generates_answer_and_counts_its_tokens(server, lm, stream):
    ((expected,),) = lm.generate([[{"role": "system", "content": "Be brief."}, *HELLO]], max_new_tokens=12)
    counts = expected.prompt_tokens, 12

    chat = by_chat(server, stream, [{"role": "developer", "content": "Be brief."}, *HELLO], max_tokens=12)
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == (expected.text, "length")
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == counts
    assert chat.choices[0].logprobs is None

    response = by_responses(server, stream, instructions="Be brief.", max_output_tokens=12)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert (response.usage.input_tokens, response.usage.output_tokens) == counts
    assert response.usage.input_tokens_details.cached_tokens > counts[0] / 2

    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    message = by_messages(server, stream, system=system, max_tokens=12)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    assert (message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens) == counts
    assert server.anthropic.messages.count_tokens(model=NAME, messages=HELLO, system=system).input_tokens == counts[0]


def test_requests_among_others_get_what_they_get_alone(server, lm):
    kinds = [
        {},
        {"temperature": 0.8, "seed": 3},
        {"frequency_penalty": 1.5},
        {"temperature": 1, "top_p": 0.6, "seed": 4},
    ]
    jobs = [([{"role": "user", "content": "Hi " * at}], kinds[at % 4], at % 3 == 0) for at in range(1, 13)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        found = pool.map(lambda job: by_chat(server, job[2], job[0], max_tokens=20, **job[1]), jobs)
    alone = [lm.generate([chat], max_new_tokens=20, **options)[0][0].text for chat, options, _ in jobs]
    assert [each.choices[0].message.content for each in found] == alone


@both_ways
def test_several_choices_have_generates_samples_and_logprobs(server, lm, stream):
    options = {"temperature": 0.9, "seed": 1, "logprobs": True, "top_logprobs": 2}
    (expected,) = lm.generate([HELLO], max_new_tokens=9, num_return_sequences=3, **options)
    found = by_chat(server, stream, max_tokens=9, n=3, **options).choices
    assert sorted(each.message.content for each in found) == sorted(each.text for each in expected)
    for choice in found:
        same, tokens = next(each for each in expected if each.text == choice.message.content), choice.logprobs.content
        assert [each.logprob for each in tokens] == pytest.approx(same.token_logprobs, abs=1e-4)
        assert {len(each.top_logprobs) for each in tokens} == {2}
        spelt = bytes(byte for each in tokens for byte in each.bytes)
        assert spelt.decode(errors="replace") == lm.tokenizer.decode(same.token_ids)


def answer_after_the_call(lm, call):
    turns = [{"role": "assistant", "content": "", "tool_calls": [{"name": "weather", "arguments": call}]}]
    turns += [{"role": "tool", "content": "Rain"}]
    tools = [WEATHER | {"parameters": CITY}]
    return lm.generate([HELLO + turns], tools=tools, max_new_tokens=8)[0][0].text


@both_ways
def test_a_round_of_a_tool_call_in_chat_completions(server, lm, stream):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    first = by_chat(server, stream, tools=tools, tool_choice="required", parallel_tool_calls=False).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    turns = [first.message.model_dump(exclude_none=True), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = by_chat(server, stream, HELLO + turns, tools=tools, max_tokens=8)
    assert second.choices[0].message.content == answer_after_the_call(lm, json.loads(call.function.arguments))


@both_ways
def test_a_round_of_a_tool_call_in_responses(server, lm, stream):
    tools = [{"type": "function", **WEATHER, "parameters": CITY}, {"type": "web_search"}]
    choice = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    (call,) = by_responses(server, stream, tools=tools, **choice).output
    turns = [call.model_dump(), {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    second = by_responses(server, stream, HELLO + turns, tools=tools, max_output_tokens=8)
    assert second.output_text == answer_after_the_call(lm, json.loads(call.arguments))


@both_ways
def test_a_round_of_a_tool_call_in_messages(server, lm, stream):
    tools, choice = [WEATHER | {"input_schema": CITY}], {"type": "any", "disable_parallel_tool_use": True}
    first = by_messages(server, stream, tools=tools, tool_choice=choice, max_tokens=8000)
    (call,) = first.content
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = by_messages(server, stream, HELLO + turns, tools=tools, max_tokens=8)
    assert second.content[0].text == answer_after_the_call(lm, call.input)


def test_each_protocol_takes_a_schema(server, lm):
    expected, form = lm.generate([HELLO], json_schema=CITY)[0][0].text, {"name": "city", "schema": CITY}
    assert json.loads(expected)["city"] in ("Oslo", "Lima")
    chat = by_chat(server, False, response_format={"type": "json_schema", "json_schema": form})
    response = by_responses(server, False, text={"format": {"type": "json_schema", **form}})
    message = by_messages(
        server, False, max_tokens=99, output_config={"format": {"type": "json_schema", "schema": CITY}}
    )
    assert [chat.choices[0].message.content, response.output_text, message.content[0].text] == [expected] * 3
    assert (response.text.format.name, response.text.format.schema_) == ("city", CITY)
    assert (chat.choices[0].finish_reason, response.status, message.stop_reason) == ("stop", "completed", "end_turn")


@both_ways
def test_a_stop_string_is_named_and_a_last_reply_is_continued_in_messages(server, lm, stream):
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    text = lm.generate([begun], max_new_tokens=40)[0][0].text
    stop = next(letter for letter in text[2:] if letter.isascii() and letter not in text[:2])
    message = by_messages(server, stream, begun, max_tokens=40, stop_sequences=[stop])
    assert message.content[0].text == text.partition(stop)[0]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_reasoning_is_given_apart_in_each_protocol(tmp_path):
    folder, short = chat_model(tmp_path, "qwen3_5_think"), {"max_output_tokens": 4}
    expected = shardwise.load(folder).generate([HELLO], max_new_tokens=9)[0][0]
    assert expected.reasoning and not expected.text
    with serving(folder) as server:
        for stream in (False, True):
            assert by_chat(server, stream, max_tokens=9).choices[0].message.reasoning_content == expected.reasoning
            assert by_responses(server, stream, max_output_tokens=9).output[0].content[0].text == expected.reasoning
            assert by_messages(server, stream, max_tokens=9).content[0].thinking == expected.reasoning
        assert by_messages(server, False, max_tokens=9, thinking={"type": "disabled"}).content[0].type == "text"
        # Codex sends instructions and then a developer's message, and this template takes only one of them.
        twice = by_responses(server, False, [{"role": "developer", "content": "B"}, *HELLO], instructions="A", **short)
        once = by_responses(server, False, instructions="A\n\nB", **short)
        assert twice.output[0].content == once.output[0].content
        assert twice.usage.input_tokens == once.usage.input_tokens


@both_ways
def test_echo_gives_the_logprobs_that_the_harness_reads(server, folder, stream):
    prompts, reference = [[40, 50, 60, 70, 80] * 9, [41, 42, 43]], models.reference(folder)
    for _ in range(2):  # the second time, the prompts are in the cache
        given = {"max_tokens": 1, "logprobs": 1, "echo": True, "temperature": 0, "seed": 1234, "stream": stream}
        reply = server.openai.completions.create(model=NAME, prompt=prompts, **given)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        for ids, choice in zip(prompts, choices, strict=True):
            expected = reference(torch.tensor([ids])).logits[0].log_softmax(1).detach()
            found, best = choice.logprobs, expected.amax(1).tolist()
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            own = [*expected[range(len(ids) - 1), ids[1:]].tolist(), best[-1]]
            assert found.token_logprobs[1:] == pytest.approx(own, abs=1e-4)
            assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(best, abs=1e-4)
            assert [choice.text[at] for at in found.text_offset[:-1]] == found.tokens[:-1]


def test_completions_continue_each_text_and_may_only_echo_it(server, lm):
    prompts = ["The sky", "A"]
    expected = [each[0].text for each in lm.generate(prompts, max_new_tokens=7)]
    create = server.openai.completions.create
    assert [each.text for each in create(model=NAME, prompt=prompts, max_tokens=7).choices] == expected
    texts = ["", ""]
    for chunk in create(model=NAME, prompt=prompts, max_tokens=7, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompt + text for prompt, text in zip(prompts, expected, strict=True)]
    (scored,) = create(model=NAME, prompt="né", max_tokens=0, echo=True, logprobs=0).choices
    assert (scored.text, scored.logprobs.text_offset) == ("né", [0, 1, 1])


@pytest.mark.covering
@pytest.mark.parametrize("loading", [{"device_map": {"": "disk"}}, {"load_in_4bit": True}], ids=["streamed", "4 bits"])
@pytest.mark.parametrize("family", ["t5", "qwen3.5", "mixtral", "bloom"])
def test_other_models_and_layouts_are_served_with_the_given_defaults(checkpoint, family, loading):
    folder, defaults = checkpoint(family), {"num_beams": 2, "max_new_tokens": 6}
    expected = [each[0].text for each in shardwise.load(folder, **loading).generate(["The sky", "A"], **defaults)]
    with serving(folder, defaults, loading) as server:
        assert [
            each.text for each in server.openai.completions.create(model=NAME, prompt=["The sky", "A"]).choices
        ] == expected
        assert "no chat template" in server.ask("/v1/chat/completions", {"messages": HELLO})[1]["error"]["message"]


def test_an_adapter_is_served_under_its_own_name(folder, lm, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(models.reference(folder), config).save_pretrained(tmp_path)
    expected = [each.generate(["The sky"])[0][0].text for each in (lm, shardwise.load(tmp_path))]
    with serving(folder, loading={"lora_modules": {"mine": tmp_path}}) as server:
        names = [each.id for each in server.openai.models.list()]
        found = [server.openai.completions.create(model=name, prompt="The sky").choices[0].text for name in names]
    assert (names, found) == ([NAME, "mine"], expected) and len(set(found)) == 2
