"""Rows with settings of their own, OpenAI's batch form, and bad rows."""

import csv
import json
import tracemalloc

import jsonschema
import pyarrow
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from pyarrow import parquet

import shardwise
from shardwise import ShardwiseError
from shardwise.api.requests import Requests
from shardwise.data.prompt_files import PromptRow
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.settings import seed_at
from tests.model.test_many_adapters import adapted
from tests.support import models, oracle
from tests.tasks.generation.test_batch_jobs import POINT
from tests.tasks.generation.test_chat_replies import TOOLS, caller  # noqa: F401
from tests.tasks.generation.test_defaults import saved
from tests.tasks.generation.test_job_records import keep, lines_of

HI = [{"role": "user", "content": "Hi"}]
ROWS = [
    {"id": "plain", "prompt": "The sky"},
    {"id": "short", "prompt": "The sky", "max_new_tokens": 2},
    {"id": "seeded", "prompt": "The sea", "temperature": 0.5, "top_k": 9, "seed": 7},
    {"id": "sampled", "prompt": "The sea", "do_sample": True},
    {"id": "beams", "prompt": "A", "num_beams": 2, "num_return_sequences": 2},
    {"id": "schema", "prompt": "A", "json_schema": POINT, "max_new_tokens": 40},
    {"id": "stopped", "prompt": "The sky", "stop": ["[END]", "\N{REPLACEMENT CHARACTER}"]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def lm(folder):
    return shardwise.load(folder)


@pytest.fixture(scope="module")
def alone(lm):
    """The tokens of each of ROWS in a call of its own, under --max-new-tokens 5 --seed 3."""
    found = []
    for place, row in enumerate(ROWS):
        own = {key: value for key, value in row.items() if key not in ("id", "prompt")}
        (completions,) = lm.generate(row["prompt"], **{"max_new_tokens": 5, "seed": seed_at(3, place)} | own)
        found.append([each.token_ids for each in completions])
    return found


@pytest.fixture
def job(folder, tmp_path, command):
    """Runs `generate` on rows, and gives its status, its lines and its messages."""

    def run(rows, *options, name="in.jsonl"):
        if rows is not None:
            keep(tmp_path / name, rows)
        output, usual = tmp_path / "out.jsonl", ["--max-new-tokens", 5, "--seed", 3]
        status, _, errors = command(
            "generate", folder, "--input", tmp_path / name, "--output", output, *usual, *options
        )
        return status, lines_of(output) if output.exists() else [], errors

    return run


def tokens_of(lines):
    return [[each["token_ids"] for each in line["completions"]] for line in lines]


def test_each_dict_gets_what_it_gets_alone(lm, folder, alone):
    found = lm.generate(ROWS, max_new_tokens=5, seed=3)
    assert [[each.token_ids for each in completions] for completions in found] == alone
    search = {"do_sample": True, "temperature": 0.5, "top_k": 9, "max_new_tokens": 5}
    oracle.assert_same_completions(found[2:3], [oracle.generate(models.reference(folder), "The sea", 7, **search)])
    jsonschema.validate(json.loads(found[5][0].text), POINT)
    assert len(found[1][0].token_ids) == 2 and found[6][0].finish_reason == "stop"


def test_a_dict_is_told_from_a_message_and_its_last_turn_is_continued(lm):
    begun = [*HI, {"role": "assistant", "content": "We"}]
    chat, row, rows = (
        lm.generate(each, max_new_tokens=3) for each in (begun, {"messages": begun}, [{"prompt": begun}])
    )
    assert chat[0][0].token_ids == row[0][0].token_ids == rows[0][0].token_ids


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_each_row_of_a_file_gets_what_it_gets_alone(job, alone, kind, tmp_path):
    names, path = list(dict.fromkeys(key for row in ROWS for key in row)), tmp_path / f"in.{kind}"
    if kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            cells = [[json.dumps(v) if isinstance(v := row.get(n), dict | list) else v for n in names] for row in ROWS]
            csv.writer(file).writerows([names, *cells])
    elif kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist([dict.fromkeys(names) | row for row in ROWS]), path)
    status, lines, errors = job(ROWS if kind == "jsonl" else None, name=path.name)
    assert (status, tokens_of(lines), "not used" in errors) == (0, alone, False)
    assert [line["id"] for line in lines] == [row["id"] for row in ROWS]
    assert lines[0]["completions"][0]["prompt_tokens"] == len("The sky")


def test_a_row_never_names_a_file(lm, tmp_path, caplog):
    (file := tmp_path / "schema.json").write_text(json.dumps(POINT))
    causes = {"json_schema": "cannot name a file", "tools": "not valid JSON", "logit_bias": "logit_bias"}
    for name, cause in causes.items():
        with pytest.raises(ShardwiseError, match=cause):
            lm.generate({"messages": HI, name: str(file)})
    lm.generate({"messages": HI, "chat_template": str(file), "assistant_model": "./missing"}, max_new_tokens=1)
    assert all(f"cannot have its own '{name}'" in caplog.text for name in ("chat_template", "assistant_model"))


BAD = [
    ({"id": 1, "question": "Hi"}, "none of the keys"),
    ({"id": 2, "prompt": "Hi", "top_p": 7}, "top_p"),
    ({"id": 3, "prompt": "Hi", "adapter": "absent"}, "no adapter called"),
    ({"id": 4, "prompt": "Hi", "max_new_tokens": 10**6}, "context holds"),
    ({"id": 5, "prompt": "Hi", "json_schema": {"type": "nothing"}}, "schema"),
]


def test_a_bad_row_is_refused_before_any_is_answered(job):
    for row, cause in BAD[:2]:
        status, lines, errors = job([ROWS[0], row])
        assert (status, lines, cause in errors) == (2, [], True)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_bad_rows_get_their_errors_and_the_job_resumes_among_them(job, alone, tmp_path, processes):
    rows, options = [BAD[0][0], *ROWS[1:4], *(row for row, _ in BAD[1:]), ROWS[4]], ["--skip-bad-rows", "--resume"]
    status, lines, errors = job(rows, *options, "--processes", processes)
    assert (status, tokens_of([*lines[1:4], lines[-1]]), "5 of the 9" in errors) == (0, alone[1:5], True)
    for line, (row, cause) in zip([lines[0], *lines[4:8]], BAD, strict=True):
        assert line["id"] == row["id"] and cause in line["error"] and "completions" not in line
    for kept in (3, 6):
        keep(tmp_path / "out.jsonl", lines[:kept])
        again = job(rows, *options, "--processes", processes)[1]
        assert [line.get("error") or tokens_of([line]) for line in again] == [
            line.get("error") or tokens_of([line]) for line in lines
        ]


@pytest.mark.parametrize(
    ("rows", "option"), [(ROWS[:1], "--dry-run"), ([], "--dry-run"), (ROWS[:1], "--num-beams=1000000000")]
)
def test_a_job_that_does_not_run_writes_no_bad_row_over_earlier_results(job, tmp_path, rows, option):
    keep(tmp_path / "out.jsonl", [{"earlier": 1}])
    assert job([BAD[0][0], *rows], "--skip-bad-rows", "--overwrite", option)[1] == [{"earlier": 1}]


def test_a_single_bad_prompt_is_skipped_too(command, folder):
    status, output, _ = command("generate", folder, "Hi", "--max-new-tokens", 10**6, "--skip-bad-rows")
    assert (status, "context holds" in json.loads(output)["error"]) == (0, True)


def test_a_stream_takes_a_dict(lm):
    assert "".join(lm.stream(ROWS[2], max_new_tokens=5)) == lm.generate(ROWS[2], max_new_tokens=5)[0][0].text


@pytest.mark.parametrize("own", [{"tool_choice": "required"}, {"max_tokens": 2, "max_new_tokens": 3}])
def test_no_setting_of_a_row_is_dropped_in_silence(lm, own):
    with pytest.raises(ShardwiseError, match=r"tool-choice has no effect|max_tokens and max_new_tokens"):
        lm.generate([{"messages": HI}, {"prompt": "Hi"} | own], max_new_tokens=1)


def test_several_prompts_show_their_calls(caller, command, tmp_path):  # noqa: F811
    keep(tmp_path / "in.jsonl", [{"messages": HI, "tools": TOOLS}] * 2)
    output = command("generate", caller, "--input", tmp_path / "in.jsonl", "--max-new-tokens", 90)[1]
    assert [json.loads(line)["completions"][0]["tool_calls"][0]["name"] for line in output.splitlines()] == ["now"] * 2


def test_only_a_chats_line_has_the_parts_of_a_reply(job):
    chat, text = (line["completions"][0] for line in job([{"messages": HI}, ROWS[0]])[1])
    assert (chat["reasoning"], chat["tool_calls"], text.keys() & {"reasoning", "tool_calls"}) == (None, [], set())


def test_a_file_of_only_bad_rows_is_answered(job, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 1, "prompt": "a", "seed": -1}\n{"prompt": "cut\n{"prompt": {}}\n')
    status, lines, _ = job(None, "--skip-bad-rows")
    assert (status, [bool(line["error"]) for line in lines]) == (0, [True] * 3)


def test_a_row_that_fails_as_it_runs_leaves_the_others(command, tmp_path):
    model = models.build("llama", num_hidden_layers=1)
    model.model.embed_tokens.weight.data[269] = float("nan")
    keep(tmp_path / "in.jsonl", [{"input_ids": ids} for ids in ([5, 6], [5, 269], [7])])
    job = "generate", models.save(model, tmp_path / "model"), "--input", tmp_path / "in.jsonl", "--max-new-tokens", 2
    status, output, _ = command(*job, "--json", "--skip-bad-rows")
    first, failed, last = map(json.loads, output.splitlines())
    assert (status, "NaN" in failed["error"]) == (0, True)
    assert tokens_of([first, last]) == [[oracle.generate(model, ids, max_new_tokens=2)[0][0]] for ids in ([5, 6], [7])]
    assert command(*job)[0] == 2


def test_a_job_whose_rows_have_other_settings_is_not_resumed(job):
    job(ROWS[:3])
    status, _, errors = job([*ROWS[:2], ROWS[2] | {"seed": 8}], "--resume")
    assert (status, "other prompts" in errors) == (2, True)


def test_a_job_of_version_2_goes_on_without_its_rows_settings(job, tmp_path):
    _, lines, _ = job([{"prompt": "a"}, {"prompt": "b"}])
    keep(tmp_path / "out.jsonl", lines[:1])
    record = tmp_path / "out.jsonl.job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    status, again, errors = job([{"id": 1, "prompt": "a", "seed": "x"}, {"prompt": "b", "max_tokens": 1}], "--resume")
    assert (status, tokens_of(again), "own settings" in errors) == (0, tokens_of(lines), True)


def test_a_batch_row_may_ask_for_several_choices(job, folder):
    body = {"model": folder.name, "prompt": "The sky", "n": 2}
    (line,) = job([{"custom_id": "a", "url": "/v1/completions", "body": body}])[1]
    assert [each["index"] for each in line["response"]["body"]["choices"]] == [0, 1]


def test_a_batch_row_of_plain_text_gets_no_system_message(job, folder):
    chat = {"custom_id": "a", "body": {"model": folder.name, "messages": HI}}
    text = {"custom_id": "b", "url": "/v1/completions", "body": {"model": folder.name, "prompt": "The sky"}}
    plain, instructed = (
        [line["response"]["body"]["usage"]["prompt_tokens"] for line in job([chat, text], "--overwrite", *more)[1]]
        for more in ((), ("--system", "Be brief."))
    )
    assert instructed[0] > plain[0] and instructed[1] == plain[1]


def test_batch_rows_are_answered_in_their_form(job, lm, folder, tmp_path):
    peer = adapted(models.reference(folder), tmp_path / "adapter")
    bodies = [
        ("/v1/chat/completions", {"model": folder.name, "messages": HI, "max_tokens": 3, "logprobs": True}),
        ("/v1/completions", {"model": "tuned", "prompt": "The sky", "temperature": 0}),
        ("/v1/responses", {"model": folder.name, "input": "Hi", "max_output_tokens": 3}),
        ("/v1/completions", {"model": "tunde", "prompt": "The sky"}),
        ("/v1/chat/completions", {"model": "tuned", "messages": HI, "stream": True}),
        ("/v1/embeddings", {"model": "tuned", "input": "Hi"}),
    ]
    rows = [
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body} for at, (url, body) in enumerate(bodies)
    ]
    options = "--lora-modules", f"tuned={tmp_path / 'adapter'}", "--skip-bad-rows", "--resume"
    keep(tmp_path / "out.jsonl", job(rows, *options)[1][:1])
    status, lines, _ = job(rows, *options)
    assert (status, [line["custom_id"] for line in lines]) == (0, [row["custom_id"] for row in rows])
    chat, text, response = (line["response"]["body"] for line in lines[:3])
    chat, ((own,),) = ChatCompletion.model_validate(chat), lm.generate(HI, max_new_tokens=3)
    assert chat.choices[0].message.content == own.text == response["output"][0]["content"][0]["text"]
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (own.prompt_tokens, len(own.token_ids))
    tokens = oracle.generate(peer, "The sky", max_new_tokens=5)[0][0]
    assert Completion.model_validate(text).choices[0].text == lm.tokenizer.decode(tokens, skip_special_tokens=True)
    for line, cause in zip(lines[3:], ["no adapter called 'tunde'", "stream", "url"], strict=True):
        assert line["response"] is None and cause in line["error"]["message"]
    with pytest.raises(ShardwiseError, match="only --input takes"):
        lm.generate(rows[:1])


def test_a_batch_row_has_its_own_tools_and_gets_their_calls(caller, command, tmp_path):  # noqa: F811
    body = {"model": "any", "messages": HI, "tools": [{"type": "function", "function": tool} for tool in TOOLS]}
    choices = ["auto", {"type": "function", "function": {"name": "heat"}}]
    keep(tmp_path / "in.jsonl", [{"custom_id": "a", "body": body | {"tool_choice": each}} for each in choices])
    output = command("generate", caller, "--input", tmp_path / "in.jsonl", "--max-new-tokens", 90)[1]
    replies = [ChatCompletion.model_validate(json.loads(line)["response"]["body"]) for line in output.splitlines()]
    assert [each.choices[0].message.tool_calls[0].function.name for each in replies] == ["now", "heat"]
    assert replies[0].choices[0].finish_reason == "tool_calls"


def test_a_prompt_file_is_one_prompt(command, folder, tmp_path):
    texts, options = ["One\n\ntwo\n", '{"prompt": "x"}'], []
    for at, text in enumerate(texts):
        (tmp_path / f"{at}.json").write_text(text)
        options += ["--prompt-file", tmp_path / f"{at}.json"]
    _, output, _ = command("generate", folder, "First", *options, "--max-new-tokens", 1, "--json")
    assert [json.loads(line)["prompt"] for line in output.splitlines()] == ["First", *texts]
    assert "would replace the input" in command("generate", folder, *options, "--output", options[1], "--overwrite")[2]
    assert "--prompt-file cannot read standard input" in command("generate", folder, "--prompt-file", "-")[2]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(lm):
    session, held = lm._session, []
    for count in (10, 150, 300):
        rows = (PromptRow([5], settings={"stop": [f"{at:010000}"]}) for at in range(count))
        tracemalloc.start()
        requests = Requests(session, rows, count, session.settings(GenerationOptions()))
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        requests.close()
    assert held[2] < held[1] + 100_000
