"""Runs the examples of the README, the manual and the help pages, with tiny models under the real ones' names."""

import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from shardwise.cli.main import app
from tests.docs import reference
from tests.support import models, patches

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: [
        block
        for block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
        if "shardwise" in block[1] or block[0] == "python"
    ]
    for name, text in PAGES.items()
} | {"help": [("sh", re.search(r"Example: (.*)", app[name].help)[1]) for name in reference.commands()]}
# Budgets for a fresh process, accelerators and eight processes are not to be had here, and are tested elsewhere.
SCALED_DOWN = {
    r"--max-memory cuda:\S+": "",
    r"(cpu=|\"cpu\": \")\d+[GM]iB": r"\g<1>64GiB",
    r"layers=\[12\]": "layers=[1]",
    r"gpt_neox\.layers\.11": "transformer.h.0",
    r"--processes \d+": "--processes 1",
    r"shardwise serve .*": r"\g<0> --dry-run",  # it would never end
}
NAMES = [
    *("MODEL", "distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("EleutherAI/pythia-410m", "EleutherAI/gpt-neox-20b", "cerebras/Cerebras-GPT-13B"),
    *("Qwen/Qwen3-30B-A3B-FP8", "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/gpt-j-6b"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny = models.build("gpt2", max_position_embeddings=2048, num_hidden_layers=1)
    folder = models.save(tiny, tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    return folder


@pytest.fixture
def users_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for name in NAMES:
        shutil.copytree(model, name)
    shutil.copytree(ROOT / "examples", "examples")
    for name in ("book", "notes", "plays", "prompts", "wikitext2_test"):
        Path(f"{name}.txt").write_text("The sky is blue.\nThe sea is grey.\n")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    Path("chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 30)
    replies = [{"role": "assistant", "text": text, "rank": rank} for rank, text in enumerate(("Hello", "Go away"))]
    tree = {"message_tree_id": "a", "prompt": {"role": "prompter", "text": "Hi", "replies": replies}}
    Path("oasst_trees.jsonl").write_text((json.dumps(tree) + "\n") * 5)
    Path("questions.jsonl").write_text(json.dumps({"prompt": "Two and two make", "answer": "4"}))
    Path("schema.json").write_text('{"type": "boolean"}')
    Path("recipe.yaml").write_text("model: MODEL\ndata: chats.jsonl\noutput_dir: from-recipe\n")


@pytest.fixture
def local_tasks(users_folder, monkeypatch):
    """The manual's own task file, also in place of the tasks whose data is on the hub."""
    from lm_eval.tasks import TaskManager

    task = re.search(r"```yaml\n(task: lambada_local.*?)```", PAGES["evaluation.md"], re.DOTALL)[1]
    Path("tasks").mkdir()
    for name in ("lambada_local", "lambada_openai", "arc_easy"):
        Path(f"tasks/{name}.yaml").write_text(task.replace("lambada_local", name))
    Path("lambada_test.jsonl").write_text("".join(f'{{"text": "It is {number}"}}\n' for number in range(7)))
    make = TaskManager.__init__
    with patches.optional():  # only some pages evaluate a task
        monkeypatch.setattr(
            TaskManager, "__init__", lambda self, **_: make(self, include_path="tasks", include_defaults=False)
        )


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run_in_the_order_given(page, local_tasks, command):
    names, count = {}, 0
    for language, block in EXAMPLES[page]:
        for pattern, smaller in SCALED_DOWN.items():
            block = re.sub(pattern, smaller, block)
        if language == "python":
            exec(block, names)
            count += 1
            continue
        for words in (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()):
            if words[:1] == ["shardwise"]:
                status, _, errors = command(*words[1:])
                assert status == 0, f"{shlex.join(words)}\n{errors}"
                count += 1
    assert count


def test_the_reference_of_options_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run: python -m tests.docs.reference"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    assert [link for link in re.findall(r"]\((?!https:)([^)#]+)", PAGES[page]) if not (folder / link).exists()] == []


def test_every_listed_error_is_one_that_the_source_has():
    source = "".join(path.read_text() for kind in ("py", "toml") for path in ROOT.glob(f"src/**/*.{kind}"))
    quoted = re.findall(r"^\| `([^`]+)`", PAGES["errors.md"], re.MULTILINE)
    assert quoted and [words for words in quoted if words not in source] == []
