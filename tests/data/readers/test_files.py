import csv
import gzip
import io
import json
import os

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from shardwise import ShardwiseError
from shardwise.data.readers import json_rows
from shardwise.data.readers.containers import HubDataset
from shardwise.data.readers.rows import ROW_LIMIT

CHATS = [["Hi", "Hello"], ['a|b, "c";\td', "line\nbreak\u2028é", "007", "null"]]
EXPECTED = [
    "<|prompter|>Hi$<|assistant|>{Hello$}",
    '<|prompter|>a|b, "c";\td$<|assistant|>{line\nbreak\u2028é$}<|prompter|>007$<|assistant|>{null$}',
]


def turns(chat, role, content, names):
    return [{role: names[at % 2], content: said} for at, said in enumerate(chat)]


def tree(nodes):
    return {**nodes[0], "replies": [tree(nodes[1:])] if nodes[1:] else []}


OASST = ("role", "text", ("prompter", "assistant"))
FORMS = {
    "messages": [{"messages": turns(chat, "role", "content", ("user", "assistant"))} for chat in CHATS],
    "sharegpt": [{"conversations": turns(chat, "from", "value", ("human", "gpt"))} for chat in CHATS],
    "alpaca": [
        {"instruction": chat[-2], "input": "", "output": chat[-1], "history": [chat[:2]] * (len(chat) > 2)}
        for chat in CHATS
    ],
    "trees": [{"message_tree_id": str(at), "prompt": tree(turns(chat, *OASST))} for at, chat in enumerate(CHATS)],
    "flat": [
        {
            **node,
            "message_id": f"{number}.{at}",
            "parent_id": f"{number}.{at - 1}" if at else None,
            "deleted": False,
        }
        for number, chat in enumerate(CHATS)
        for at, node in reversed(list(enumerate(turns(chat, *OASST))))
    ],
    "dialogue": [
        {"text": chat[at], "labels": chat[at + 1], "episode_done": at + 2 == len(chat)}
        for chat in CHATS
        for at in range(0, len(chat), 2)
    ],
}


def as_table(rows, delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {key: json.dumps(cell) if isinstance(cell, list | dict) else cell for key, cell in row.items()} for row in rows
    )
    return text.getvalue().encode()


def as_parquet(rows):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


CONTAINERS = {
    "a.jsonl": as_lines,
    "a.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "array.jsonl": lambda rows: json.dumps(rows).encode(),
    "wrapped.json": lambda rows: json.dumps({"data": rows}, indent=1).encode(),
    "pretty.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "WINDOWS.JSONL": lambda rows: b"\xef\xbb\xbf\r\n" + as_lines(rows, "\r\n\r\n"),
    "a.csv": lambda rows: as_table(rows, ","),
    "excel.csv": lambda rows: (
        b"\xef\xbb\xbfMy chats;;\r\n;;\r\n"
        + as_table([{key.upper(): cell for key, cell in row.items()} | {"": ""} for row in rows], ";")
        + b";;\r\n"
    ),
    "tabs.csv": lambda rows: as_table(rows, "\t"),
    "a.tsv": lambda rows: as_table(rows, "\t"),
    "unicode.tsv": lambda rows: as_table(rows, "\t").decode().encode("utf-16"),
    "notepad.jsonl": lambda rows: b"\xfe\xff" + as_lines(rows, "\r\n").decode().encode("utf-16-be"),
    "fenced.csv": lambda rows: b"```csv\n" + as_table(rows, ",") + b"```\n",
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_container_and_form_gives_the_same_examples(read, tmp_path, form, container, zipped, monkeypatch):
    if not container.endswith((".csv", ".tsv", ".parquet")):
        monkeypatch.setattr(json_rows, "_CHUNK", 50)
    path, raw = tmp_path / (container + ".gz" * zipped), CONTAINERS[container](FORMS[form])
    path.write_bytes(gzip.compress(raw) if zipped else raw)
    assert read(path).shown == EXPECTED


def test_lists_datasets_folders_and_globs(read, tmp_path):
    rows = FORMS["messages"]
    for at, row in enumerate(rows):
        (tmp_path / f"train-{at}.jsonl").write_bytes(as_lines([row]))
    (tmp_path / "README.md").write_text("Not data.")
    sources = [
        rows,
        datasets.Dataset.from_list(rows),
        tmp_path,
        f"{tmp_path}/*.jsonl",
        HubDataset(str(tmp_path), None),
    ]
    assert [read(source).shown for source in sources] == [EXPECTED] * len(sources)


def test_parlai_text(read, tmp_path):
    (tmp_path / "task.txt").write_text(
        "text:Hi\tlabels:Hello|Good day\tepisode_done:True\n\n"
        'text:a__PIPE__b, "c";\\td\tlabels:line\\nbreak\u2028é\tlabel_candidates:x|y\n'
        "text:007\tlabels:null"
    )
    assert read(tmp_path / "task.txt").shown == EXPECTED


def test_cells_stay_text(read, tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer\nNA,007\nnull,2024-01-02\n1e3,TRUE\n")
    shown = read(tmp_path / "a.csv", columns="prompt=question,completion=answer").shown
    assert shown == ["NA{007$}", "null{2024-01-02$}", "1e3{TRUE$}"]
    assert read(tmp_path / "a.csv", dataset_text_field="Answer").shown[0] == "{007$}"


def test_bytes_that_are_not_utf8_are_refused_until_named(read, tmp_path):
    (tmp_path / "old.csv").write_bytes("text\ncafé\n".encode("cp1252"))
    with pytest.raises(ShardwiseError, match=r"(?s)old\.csv.*--encoding"):
        read(tmp_path / "old.csv")
    assert read(tmp_path / "old.csv", encoding="cp1252").shown == ["{café$}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": ', "not valid JSON"),
        ('{"prompt": "a", "completon": "b"}', "Did you mean completion"),
        ('{"instruction": "a", "inptu": "b", "output": "c"}', "Did you mean input"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "role 'usr'"),
        ('{"question": "a", "answer": "b"}', "--columns"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"input_ids": [1, 2], "labels": [1]}', "line up"),
        ('{"input_ids": [1, 9999]}', "9999"),
        ("17", "not an object"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_or_counted(read, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "good"}}\n\n{line}\n{{"text": "good"}}\n')
    with pytest.raises(ShardwiseError, match=rf"(?s)a\.jsonl, line 3: .*{message}.*--skip-bad-rows"):
        read(tmp_path / "a.jsonl")
    found = read(tmp_path / "a.jsonl", skip_bad_rows=True)
    assert (found.shown, found.tally.dropped) == (["{good$}"] * 2, {"bad row": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3"),
        ("a.json", '[\n{"text": "a"},\n', "not valid JSON"),
        ("a.csv", 'text\nfine\n"never closed\nmore\n', "line 3"),
        ("a.csv", "prompt,completion\na,b,c\n", "line 2: it has 3 cells"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.txt.gz", "not gzip", r"a\.txt\.gz"),
        ("a.xlsx", "PK", "Save it as"),
        ("empty.jsonl", "\n", "empty has nothing"),
    ],
)
def test_a_broken_file_is_refused(read, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ShardwiseError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "frame"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_a_row_past_the_limit_is_refused(read, tmp_path, name, frame):
    (tmp_path / name).write_text(frame % ("x" * (ROW_LIMIT + 1)))
    with pytest.raises(ShardwiseError, match="limit"):
        read(tmp_path / name)


def test_a_line_inside_a_cell_is_never_the_header(read, tmp_path):
    (tmp_path / "a.csv").write_text('text\nfirst\n"Fields:\nprompt, completion\n| Input | Output | System |"\n')
    assert read(tmp_path / "a.csv").shown == ["{first$}", "{Fields:\nprompt, completion\n| Input | Output | System |$}"]


def test_a_frame_and_harmless_extra_columns(read):
    rows = [{"instruction": "a", "output": "b", "story": "x", "system_id": 1}]
    assert read(datasets.Dataset.from_list(rows).to_pandas()).shown == ["<|prompter|>a$<|assistant|>{b$}"]


def test_what_could_be_misread_is_refused(read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    unclear = {
        "pipe": tmp_path / "pipe",
        "is a list": [{"text": ["a", "b"]}],
        "episode_done": [{"text": "a", "labels": "pos"}] * 2,
    }
    for message, source in unclear.items():
        with pytest.raises(ShardwiseError, match=message):
            read(source)


def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(read, tmp_path):
    for header, expected in {"prompt,completion": "a{ b$}", "prompt, completion": "a{b$}"}.items():
        (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
        assert read(tmp_path / "a.csv").shown == [expected]


def test_a_comma_in_the_only_column_is_text(read, tmp_path):
    (tmp_path / "a.csv").write_text('text\nYes, please\n"No; thanks"\n')
    found = read(tmp_path / "a.csv")
    assert found.shown == ["{Yes, please$}", "{No; thanks$}"]
    assert "the comma in line 2 is text" in found.summary()


def test_a_line_with_too_many_separators_is_refused(read, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "," * 1_000_001)
    with pytest.raises(ShardwiseError, match="line 2 has over 1,000,000 separators"):
        read(tmp_path / "a.csv")
