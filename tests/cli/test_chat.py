import io
import json
import sys

import pytest

import shardwise
from tests.support import models

pytestmark = pytest.mark.shallow

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}{{ 'a:' * add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.save(models.build("llama"), tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def chat(command, folder, monkeypatch):
    def talk(typed, *options, model=folder, terminal=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        sys.stdin.isatty = lambda: terminal
        return command("chat", model, "--max-new-tokens", 4, *options)

    return talk


def replies(output):
    return [json.loads(line)["reply"] for line in output.splitlines()]


def answer(folder, *contents, system=()):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    messages = [{"role": "system", "content": text} for text in system] + turns
    return shardwise.load(folder).generate([messages], max_new_tokens=4)[0][0].text


def test_each_reply_sees_the_history_until_it_is_cleared(chat, folder):
    first = answer(folder, "Hi")
    second = answer(folder, "Hi", first, "Why?")
    assert second != answer(folder, "Why?")
    assert replies(chat("Hi\n\nWhy?\n/clear\nHi\n/exit\nunread\n", "--json")[1]) == [first, second, first]
    assert chat("Hi\n")[:2] == (0, first + "\n")


def test_commands_never_reach_the_model(chat, folder):
    status, output, errors = chat("/help\n/hlep\n/tmp is?\n", "--json", terminal=True)
    assert (status, replies(output)) == (0, [answer(folder, "/tmp is?")])
    assert "/help shows this" in errors and "no command /hlep" in errors


def test_each_turn_has_a_seed_of_its_own(chat, folder):
    found = replies(chat("Hi\n/clear\nHi\n", "--json", "--temperature", 5, "--seed", 1)[1])
    both = shardwise.load(folder).generate(
        [[{"role": "user", "content": "Hi"}]] * 2, temperature=5, seed=1, max_new_tokens=4
    )
    assert found == [each[0].text for each in both] and found[0] != found[1]


def test_a_reply_may_use_all_that_the_history_leaves_and_says_if_it_is_cut(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    _, output, errors = command("chat", folder, "--max-length", 40, "--min-new-tokens", 50, "--json")
    ((whole,),) = shardwise.load(folder).generate(
        [[{"role": "user", "content": "Hi"}]], min_new_tokens=50, max_new_tokens=33
    )
    assert (replies(output), "The reply was cut" in errors) == ([whole.text], True)


def test_the_oldest_turns_are_forgotten_and_the_system_message_is_not(chat, folder):
    status, output, errors = chat("x" * 45 + "\n" + "y" * 45 + "\n", "--system", "Be brief", "--json")
    assert (status, replies(output)[1]) == (0, answer(folder, "y" * 45, system=["Be brief"]))
    assert "2 oldest messages are forgotten" in errors


def test_a_message_that_cannot_fit_ends_a_script_and_not_a_person(chat, folder):
    assert chat("x" * 200 + "\nHi\n")[0] == 2
    status, output, errors = chat("x" * 200 + "\nHi\n", "--json", terminal=True)
    assert (status, replies(output)) == (0, [answer(folder, "Hi")])
    assert "there is room for 92" in errors


def test_a_model_without_a_template_is_refused_at_once(chat, checkpoint):
    status, _, errors = chat("", model=checkpoint("gpt2"))
    assert status == 2 and "no chat template" in errors


def test_generate_can_take_prompts_as_messages(command, folder):
    line = json.loads(command("generate", folder, "Hi", "--chat", "--json", "--max-new-tokens", 4)[1])
    assert (line["prompt"], line["completions"][0]["text"]) == ("Hi", answer(folder, "Hi"))
