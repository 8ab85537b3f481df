import json
from pathlib import Path

import lm_eval.tasks
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import shardwise
from shardwise import ShardwiseError
from shardwise.harness import ShardwiseLM
from shardwise.runtime.runner import Runner
from tests.support import models, oracle, patches
from tests.support.processes import finished

pytestmark = pytest.mark.shallow

LONG = "It went on, and on, for longer than the model can see. " * 12
PAIRS = [
    ("The sky is", " blue"),
    ("The sky is", " very grey"),
    ("The sky is ", "blue"),
    ("", "Alone"),
    (LONG, " The end"),
]
TEXTS = [("A short text.",), (LONG,)]
PROMPTS = [
    ("Question: What is the sky?\nAnswer:", {"until": ["\n", "e"], "max_gen_toks": 12}),
    (LONG, {"until": ".", "max_gen_toks": 6}),
]


def requests(kind, arguments):
    return [Instance(kind, {}, each, 0) for each in arguments]


def hf_back_end(**arguments):
    """It calls `tie_weights`, which overwrites Flan-T5's own head with the embedding. This puts the head back."""
    lm = HFLM(**arguments)
    if lm.backend == "seq2seq":
        lm.model.lm_head = models.reference(arguments["pretrained"]).lm_head
    return lm


def assert_same_as_hf(ours, theirs, tolerance):
    found, expected = (lm.loglikelihood(requests("loglikelihood", PAIRS)) for lm in (ours, theirs))
    assert found == [(pytest.approx(logprob, abs=tolerance), greedy) for logprob, greedy in expected]
    found, expected = (lm.loglikelihood_rolling(requests("loglikelihood_rolling", TEXTS)) for lm in (ours, theirs))
    assert found == pytest.approx(expected, abs=tolerance, rel=1e-6)
    found, expected = (lm.generate_until(requests("generate_until", PROMPTS)) for lm in (ours, theirs))
    assert found == expected


@pytest.mark.parametrize("placement", [{}, {"device_map": {"": "disk"}}])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt-neo", "flan-t5"])
@pytest.mark.covering
def test_answers_equal_the_hf_back_ends(checkpoint, family, placement):
    common = {"pretrained": str(checkpoint(family)), "device": "cpu", "dtype": "float32", "max_length": 96}
    assert_same_as_hf(ShardwiseLM(**common, **placement), hf_back_end(**common), 1e-3)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("google/flan-t5-small", marks=pytest.mark.slow)]
)
def test_answers_equal_the_hf_back_ends_on_real_models(name):
    common = {"pretrained": name, "device": "cpu", "dtype": "float32", "max_length": 64}
    assert_same_as_hf(ShardwiseLM(**common), hf_back_end(**common), 2e-3)


def test_model_args_an_adapter_and_the_registry(tmp_path):
    # No spare rows, which the hf back end would cut off.
    base = models.save(models.build("gpt2", vocab_size=258), tmp_path / "base")
    shardwise.train(
        model=base,
        data=[{"text": "words"}],
        output_dir=tmp_path,
        lora_rank=2,
        **oracle.SGD | {"learning_rate": 1},
    )
    arguments = f"pretrained={base},peft={tmp_path / 'adapter'},dtype=float32,device=cpu,max_cpu_memory=20GiB"
    ours, theirs = (
        get_model(name).create_from_arg_string(arguments, {"batch_size": 2}) for name in ("shardwise", "hf")
    )
    assert isinstance(ours, ShardwiseLM)
    assert_same_as_hf(ours, theirs, 1e-3)


def test_any_end_token_stops_a_generation(tmp_path):
    model = models.build("gpt2")
    model.generation_config.eos_token_id = list(range(1, models.VOCABULARY))
    lm = ShardwiseLM(str(models.save(model, tmp_path)))
    assert len(lm.generate_until(requests("generate_until", [("Hi", {"max_gen_toks": 20})]))[0]) <= 1


def test_an_interrupted_evaluation_keeps_what_it_finished(checkpoint, tmp_path, monkeypatch):
    asked, passes = requests("loglikelihood", [(letter * 50, "!") for letter in "abcde"]), []

    def score(self, examples, *rest, real=Runner.score):
        passes.append(len(examples))
        if len(passes) == 4:
            raise KeyboardInterrupt
        return real(self, examples, *rest)

    lm = CachingLM(ShardwiseLM(str(checkpoint("gpt2")), batch_size=1), str(tmp_path / "cache.db"))
    monkeypatch.setattr(Runner, "score", score)
    with pytest.raises(KeyboardInterrupt):
        lm.loglikelihood(asked)
    assert len(lm.loglikelihood(asked)) == 5
    assert passes == [1] * 6


def test_answers_from_an_8_bit_cache_are_stored_apart_and_shared_adapters_are_refused(checkpoint, tmp_path):
    folder, path = str(checkpoint("gpt2")), str(tmp_path / "cache.db")
    exact, rounded = (CachingLM(ShardwiseLM(folder, kv_cache_dtype=each), path) for each in ("auto", "int8"))
    assert exact.dbdict.tablename != rounded.dbdict.tablename
    with pytest.raises(ShardwiseError, match="lora-modules has no effect in the harness"):
        ShardwiseLM(folder, lora_modules={"a": folder})


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A task of model-written questions, and the arguments that find it."""
    rows = [{"query": f"{at} + 1 is", "choices": [str(at + 1), str(at), "many"], "gold": 0} for at in range(7)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "sums.jsonl"), "cache_dir": str(tmp_path / "cache")}}
    task |= {
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    with patches.optional():
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return ["--tasks", "sums", "--include-path", tmp_path, "--num-fewshot", 1, "--device", "cpu"]


def test_the_command_gives_a_table_files_and_the_same_json_on_two_processes(command, checkpoint, tasks, tmp_path):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    job = [
        "eval",
        checkpoint("gpt2"),
        *tasks,
        "--tokenizer",
        tmp_path / "tokenizer",
        "--apply-chat-template",
        "--log-samples",
    ]
    status, table, _ = command(*job, "--output-path", tmp_path / "out")
    assert (status, "|sums " in table) == (0, True)
    saved = [json.loads(line) for line in next((tmp_path / "out").rglob("samples_*")).read_text().splitlines()]
    results = json.loads(finished(*job, "--json", "--processes", 2).output)
    assert results["results"] == json.loads(next((tmp_path / "out").rglob("results_*")).read_text())["results"]
    assert results["samples"]["sums"][0]["arguments"][0][0].count("[user]") == 2
    found, expected = (
        [float(pair[0]) for row in rows for pair in row["filtered_resps"]]
        for rows in (results["samples"]["sums"], saved)
    )
    assert found == pytest.approx(expected, abs=1e-4)
    assert len(found) == 21


def test_an_unknown_task_is_refused_with_the_nearest(command, checkpoint, monkeypatch):
    def only_arc(self, real=lm_eval.tasks.TaskManager.__init__, **_):  # indexing all of them takes many seconds
        real(self, include_path=str(Path(lm_eval.tasks.__file__).with_name("arc")), include_defaults=False)

    monkeypatch.setattr(lm_eval.tasks.TaskManager, "__init__", only_arc)
    status, _, errors = command("eval", checkpoint("gpt2"), "--tasks", "arc_eazy")
    assert (status, "Did you mean arc_easy" in errors) == (2, True)


def test_eval_data_gives_the_losses_that_training_starts_from(command, checkpoint, tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"instruction": "Hi", "output": "Hello"}')
    (tmp_path / "notes.txt").write_text("Some notes.")
    files = [tmp_path / "chats.jsonl", tmp_path / "notes.txt"]
    found = json.loads(command("eval", checkpoint("gpt2"), "--data", *files, "--json", "--device", "cpu")[1])
    first = shardwise.train(
        model=checkpoint("gpt2"), data=files, output_dir=tmp_path / "run", device="cpu", **oracle.SGD
    ).metrics[0]
    assert (found["loss"], found["tokens"]) == (pytest.approx(first["loss"]), 16)
    assert {name: each["loss"] for name, each in found["sources"].items()} == pytest.approx(
        {name: first[f"train_{name}_loss"] for name in ("chats", "notes")}
    )
