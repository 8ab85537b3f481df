"""What is held out is never trained on, and does not move."""

import json
import os
import resource
from pathlib import Path

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.api.data import training_data
from shardwise.data.example_builder import ExampleBuilder, Limits
from shardwise.data.mixing import shuffled
from shardwise.data.readers.split_files import split_of
from shardwise.data.vocabulary import Vocabulary
from shardwise.options.base import parse
from shardwise.options.training import TrainOptions
from tests.data.test_examples import oasst_tree
from tests.support import models, tokenizer_kinds

ROWS = [{"prompt": f"{number:02}{'.' * (number % 7)}", "completion": "!"} for number in range(40)]
TEXT = "".join(f"{number:04}" for number in range(100))


def sides(data, kind="byte-bpe", split_seed=None, **values):
    """The texts that are trained on, those that are held out, and the mixture."""
    options = parse(TrainOptions, {"data": data, "held_out_seed": split_seed, **values})
    vocabulary = Vocabulary(tokenizer_kinds.build(kind, None), options)
    builder = ExampleBuilder(vocabulary, Limits(options.max_length or 99, False, 300), "utf-8")
    found = training_data(builder, options, None)
    texts = [
        [vocabulary.tokenizer.decode(each.input_ids, skip_special_tokens=True) for s in side for each in s.examples]
        for side in (found.mixture.sources, found.held_out)
    ]
    return *texts, found.mixture


def held(data, percentage=25, **values):
    return {text[:2] for text in sides(data, validation_split_percentage=percentage, **values)[1]}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))


def test_the_same_rows_are_held_out_whatever_the_run_and_the_file(tmp_path):
    wanted = held(ROWS)
    assert len(wanted) == 10
    (tmp_path / "other.csv").write_text("completion,prompt\n" + "".join(f"!,{row['prompt']}\n" for row in ROWS[::-1]))
    assert held(ROWS, seed=7, kind="byte-fallback") == held(tmp_path / "other.csv") == wanted
    assert held(ROWS, max_length=6) == {number for number in wanted if int(number) % 7 < 4}
    assert held(ROWS, 10) < wanted < held(ROWS, 60)


def test_equal_rows_and_the_paths_of_a_tree_stay_on_one_side():
    trained, held_out, _ = sides(ROWS[:9] * 3, validation_split_percentage=25)
    assert len(held_out) == 9 and not set(trained) & set(held_out)
    assert list(map(len, sides(ROWS[:1] * 4, validation_split_percentage=25)[:2])) == [3, 1]
    trained, held_out, _ = sides(list(map(oasst_tree, "abcdefghij")), oasst_top_k=3, validation_split_percentage=30)
    assert (len(trained), len(held_out)) == (21, 9)
    assert not {text[0] for text in trained} & {text[0] for text in held_out}


@pytest.mark.parametrize(("kind", "length"), [("byte-bpe", 20), ("byte-bpe-start", 33)])
def test_the_end_of_a_text_is_held_out_wherever_its_blocks_fall(tmp_path, kind, length):
    (tmp_path / "a.txt").write_text(TEXT)
    trained, held_out, _ = sides(tmp_path / "a.txt", kind, max_length=length, validation_split_percentage=10)
    assert ("".join(trained), "".join(held_out)) == (TEXT[:360], TEXT[360:])


def test_texts_in_a_folder_are_held_out_whole_whatever_their_names(tmp_path):
    found = []
    for folder, step in ((tmp_path / "one", 1), (tmp_path / "two", -1)):
        folder.mkdir()
        for name, letter in zip("abcde", "vwxyz"[::step], strict=True):
            (folder / f"{name}.txt").write_text(letter * 30)
        found.append(sides(folder, validation_split_percentage=40)[1])
    assert found[0] == found[1] and list(map(len, found[0])) == [30, 30]


def test_a_stored_run_keeps_the_rows_and_blocks_that_its_seed_chose(tmp_path):
    assert held(ROWS, split_seed=5) == {f"{at:02}" for at in range(40) if shuffled(at, 40, (5, "held out")) < 10}
    (tmp_path / "a.txt").write_text(TEXT[:399])
    _, held_out, _ = sides(tmp_path / "a.txt", "byte-bpe-start", 5, max_length=20, validation_split_percentage=25)
    starts = [max(20 * at - 1, 0) for at in range(20) if shuffled(at, 20, (5, "held out")) < 5]
    assert held_out == [TEXT[start : start + 19] for start in starts]


def test_a_held_out_file_is_left_out_by_any_path(tmp_path):
    write(tmp_path, "d/a.jsonl", "d/b.jsonl", "d/c.jsonl")
    folder, wanted = tmp_path / "d", (["d/a.jsonl", "d/c.jsonl"], ["d/b.jsonl"])
    (tmp_path / "soft.jsonl").symlink_to(folder / "b.jsonl")
    os.link(folder / "b.jsonl", tmp_path / "hard.jsonl")
    for other in ("soft.jsonl", "hard.jsonl", "d/../d/b.*"):
        assert sides(folder, eval_data=tmp_path / other)[:2] == sides(folder / "*", eval_data=tmp_path / other)[:2]
        assert sides(folder, eval_data=tmp_path / other)[:2] == wanted
    *texts, mixture = sides(sorted(folder.iterdir()), eval_data=folder / "b.jsonl", data_weights=[1, 2, 3])
    assert (tuple(texts), mixture.weights) == (wanted, (1, 3))
    with pytest.raises(ShardwiseError, match="nothing to train on"):
        sides(folder / "b.jsonl", eval_data=tmp_path / "soft.jsonl")
    assert sides(folder / "b.jsonl", split_seed=0, eval_data=folder / "b.jsonl")[0] == ["d/b.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl", "extra.jsonl"],
        ["my-train_1.jsonl", "x.dev.jsonl", "contest.jsonl"],
        ["training/test.jsonl", "a/eval_2/train.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "data/train_b-00000-of-00001.jsonl"],
    ],
)
def test_a_folder_gives_the_splits_that_datasets_finds_in_it(tmp_path, names, caplog):
    write(tmp_path, *names)
    assert sides(tmp_path, eval_data=tmp_path)[:2] == (names[:1], names[1:2])
    assert "reading the train split" in caplog.text
    files = pytest.importorskip("datasets.data_files")
    found = files.DataFilesDict.from_patterns(files.get_data_patterns(str(tmp_path)), str(tmp_path))
    assert list(map(Path, found["train"])) == [tmp_path / names[0]]
    assert list(map(Path, found.get("validation") or found["test"])) == [tmp_path / names[1]]


def test_a_splits_name_may_have_capitals(tmp_path):
    write(tmp_path, "Train.jsonl", "TEST.jsonl", "Dog Training.jsonl")
    assert sides(tmp_path, eval_data=tmp_path)[:2] == (["Train.jsonl"], ["TEST.jsonl"])


def test_the_records_of_a_saved_data_set_are_not_taken_for_its_rows(tmp_path):
    write(tmp_path, "train/data-00000-of-00001.arrow", "train/state.json", "train/dataset_info.json")
    with pytest.raises(ShardwiseError, match="load_from_disk"):
        sides(tmp_path)


def test_without_a_training_split_only_files_with_no_splits_name_are_trained_on(tmp_path):
    write(tmp_path, "test.jsonl")
    with pytest.raises(ShardwiseError, match="has no train split, only test"):
        sides(tmp_path)
    write(tmp_path, "a.jsonl")
    assert sides(tmp_path)[0] == ["a.jsonl"]


def test_a_dict_of_splits_is_not_evaluated_on_its_training_split():
    splits = {"train": [{"text": "one"}], "test": [{"text": "two"}]}
    assert sides(splits, eval_data=splits)[:2] == (["one"], ["two"])


def test_eval_scores_the_split_that_is_asked_for(command, checkpoint, tmp_path):
    folder, model = tmp_path / "d", checkpoint("gpt2")
    write(folder, "validation.jsonl", "test.jsonl")
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, ROWS)))

    def scored(*flags):
        return json.loads(command("eval", model, "--data", folder, "--json", *flags)[1])

    assert (scored()["tokens"], scored("--split=test")["tokens"]) == (len("validation.jsonl"), len("test.jsonl"))
    job = {"validation_split_percentage": 20, "max_steps": 1, "eval_on_start": True, "seed": 3}
    run = shardwise.train(model=model, data=folder, output_dir=tmp_path / "run", **job)
    assert scored("--validation-split-percentage=20")["loss"] == pytest.approx(run.metrics[0]["eval_loss"], abs=1e-5)
    assert "has no dev split" in command("eval", model, "--data", folder, "--split=dev")[2]


def test_many_sources_need_few_open_files():
    sources = [[{"text": f"{source:02} {row}"} for row in range(2)] for source in range(60)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
    for each in free:
        os.close(each)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free), limits[1]))
    try:
        trained, held_out, _ = sides(sources, validation_split_percentage=50)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(trained + held_out) == [row["text"] for rows in sources for row in rows]
    assert [text[:2] for text in held_out] == [f"{source:02}" for source in range(60)]


def test_only_the_context_or_a_given_length_cuts_an_example(command, tmp_path):
    model = models.save(models.build("llama", max_position_embeddings=1500, num_hidden_layers=1), tmp_path / "model")
    rows = [{"prompt": "a", "completion": "b" * 1200}, {"prompt": "a", "completion": "b" * 2000}, {"text": "c" * 1199}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def lengths(*flags):
        lines = command("data", tmp_path / "a.jsonl", "--model", model, "--json", *flags)[1].splitlines()
        return [len(json.loads(line)["input_ids"]) for line in lines]

    assert (lengths(), lengths("--max-length=1100")) == ([1202, 1500, 1024, 176], [1100, 1100, 1100, 100])
    run = shardwise.train(model=model, data=rows[:1], output_dir=tmp_path / "run")
    assert run.metrics[0]["tokens"] > 1200
    assert "max_length: null" in (tmp_path / "run/recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("config", "lengths"),
    [
        (transformers.RobertaConfig(num_hidden_layers=1, max_position_embeddings=34, is_decoder=True), [32, 32]),
        (transformers.LEDConfig(max_encoder_position_embeddings=16, max_decoder_position_embeddings=8), [16, 8]),
    ],
    ids=["roberta", "led"],
)
def test_an_example_is_cut_to_the_positions_that_the_model_has(command, tmp_path, config, lengths):
    config.save_pretrained(tmp_path)
    models.byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a" * 20, "completion": "b" * 20}))
    example = json.loads(command("data", tmp_path / "a.jsonl", "--model", tmp_path, "--json")[1])
    assert list(map(len, example.values())) == lengths


@pytest.mark.parametrize("split", [None, "train"])
def test_evaluating_on_a_folder_of_only_training_files_says_so(split, tmp_path, caplog):
    write(tmp_path, "train.jsonl")
    split_of(tmp_path, split)
    assert ("reading the train split" in caplog.text) == (split is None)
