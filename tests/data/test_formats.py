import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import chardet
import pyarrow
import pyarrow.parquet
import pytest

from selfspec.data import open_prompts
from selfspec.data.rows import MAX_CHARACTERS, MAX_DEPTH
from selfspec.data.text_files import open_text

# chardet 6, which lm-eval needs, refuses UTF-16 that has no byte-order mark, and does not name a binary format.
HAS_CHARDET_7 = not chardet.__version__.startswith("6")

TEXTS = ['Café, or "tea"?', "Two\nlines; here"]
ROWS = [{"id": index, "prompt": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt\n0,"Café, or ""tea""?"\n1,"Two\nlines; here"\n'
BODY = CSV.removeprefix("id,prompt\n")
ONE_COLUMN = 'prompt\nCafé, or "tea"?\n"Two\nlines; here"\n'

SAME_PROMPTS = {
    "clean.csv": CSV,
    "semicolons.csv": 'sep=;\nid;prompt\n0;"Café, or ""tea""?"\n1;"Two\nlines; here"\n',
    "tabs.tsv": 'id\tprompt\n0\tCafé, or "tea"?\n1\t"Two\nlines; here"\n',
    "blank-rows.csv": "\n,\n" + CSV.replace("\n1", "\n\n , \n1") + ",\n\n",
    "title.csv": '"Our" prompts, May\n\nExported,2024\n' + CSV,
    "title-like-a-header.csv": "Prompt\n" + CSV,
    "names.CSV": " ID , PROMPT ,,\n" + BODY,
    "index.csv": ",prompt\n" + BODY,
    "joined.csv": CSV.replace("\n1", "\nid,prompt\n1"),
    "one-column.csv": ONE_COLUMN,
    "one-column-title.csv": "Our prompts, May\n" + ONE_COLUMN,
    "one-column-joined.csv": ONE_COLUMN.replace('\n"Two', '\nprompt\n"Two'),
    "one-column-fenced.csv": f"```csv\n{ONE_COLUMN}```\n",
    "fenced.csv": f"```\n{CSV}```",
    "space-after-quotes.csv": CSV.replace('"\n', '" \n'),
    "space-before-delimiter.csv": 'prompt,id\n"Café, or ""tea""?"  ,0\n"Two\nlines; here" , 1\n',
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n\ufeff"),
    "fenced.jsonl": f"```jsonl\n{JSONL}```\n",
    "list.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"meta": {"v": [1]}, "data": ROWS, "count": 2}),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
}


@pytest.mark.parametrize("name", SAME_PROMPTS)
def test_messy_files_equal_the_clean_one(save, texts, name):
    digest = open_prompts(save("reference.jsonl", JSONL)).digest
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", *["utf-16-be"] * HAS_CHARDET_7):
        for line_end in ("\n", "\r\n", "\r"):
            path = save(name, SAME_PROMPTS[name].replace("\n", line_end).encode(encoding, "ignore"))
            assert texts(path) == TEXTS
            source = open_prompts(path)
            assert source.digest == digest
            assert ("as windows-1252" in "".join(source.notes()).lower()) == (
                encoding == "cp1252" and "\\u00e9" not in SAME_PROMPTS[name]
            )


def test_rows_around_the_header_are_counted(save):
    source = open_prompts(save("a.csv", "Title\nMay\n" + CSV + CSV))
    assert source.notes() == ["Skipped 2 rows above the header.", "Skipped 1 row repeating the header."]


def test_a_prompt_is_not_taken_for_a_header(save, texts):
    lines = ["Next, question, please", "Why?"]
    assert texts(save("a.csv", "\n".join(["prompt", *lines]))) == lines
    assert texts(save("a.txt", "\n".join(lines))) == lines


def test_text_breaks_only_at_line_ends(save, texts):
    assert texts(save("a.txt", "One\u2028still one\r\n\r\n Two".encode("utf-16"))) == ["One\u2028still one", "Two"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("为什么天空是蓝色的" * 9, "utf-16-le"),
        ("Почему небо голубое? Как испечь хлеб?", "cp1251"),
        ("空はなぜ青いのですか。", "cp932"),
        ("为什么天空是蓝色的呢。请解释。", "gbk"),
        ("Dlaczego niebo jest błękitne? Proszę wyjaśnić.", "cp1250"),
    ],
)
def test_other_alphabets(save, texts, text, encoding):
    assert texts(save("a.csv", f"prompt\n{text}\n".encode(encoding))) == [text]


def test_utf_8_after_a_long_start_in_ascii(save, texts):
    assert texts(save("a.txt", ("fine" * 600 + "\n") * 500 + "café"))[-1] == "café"


@pytest.mark.parametrize("text", ["Café", "ß", "a \x1b[1m é", "Почему? " * 200_000], ids=range(4))
def test_utf_8_is_never_guessed_at(save, text, monkeypatch):
    monkeypatch.delattr("chardet.detect")
    with open_text(Path(save("a.txt", text))) as file:
        assert file.read() == text


def test_gzip(save, texts, refusal):
    packed = gzip.compress(CSV.encode("utf-16"))
    assert texts(save("a.csv.gz", packed)) == TEXTS
    assert "cannot be read" in refusal(save("a.csv.gz", packed[:-12]))


def test_parquet(tmp_path, texts, refusal):
    path = str(tmp_path / "a.parquet")
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    pyarrow.parquet.write_table(pyarrow.table({"Prompt ": TEXTS, "chat": chats, "hash": [b"\0", b"\1"]}), path)
    assert texts(path) == texts(path, column="chat") == TEXTS
    assert "a.parquet, row 1: the column 'hash' is a bytes" in refusal(path, column="hash")
    assert "among 'Prompt ', 'chat', 'hash'" in refusal(path, column="body")


def test_parquet_counts_images_and_names_what_it_leaves_out(tmp_path, texts):
    path = str(tmp_path / "a.parquet")
    table = {"prompt": TEXTS, "images": [[b"\0"], []], "passage": ["A", "B"]}
    pyarrow.parquet.write_table(pyarrow.table(table), path)
    assert texts(path) == TEXTS[1:]
    skipped, left_out = open_prompts(path).notes()
    assert (skipped, left_out[:18]) == ("Skipped 1 row with images or other media.", "Left out 'passage'")


@pytest.mark.parametrize("dictionary", [True, False])
def test_parquet_rows_past_the_limit_are_refused_in_little_memory(tmp_path, refusal, dictionary):
    path, column = str(tmp_path / "a.parquet"), pyarrow.chunked_array([pyarrow.array(["x" * 6_000_000])] * 32)
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), path, use_dictionary=dictionary)
    tracemalloc.start()
    try:
        assert "row 1: the row is longer than the limit" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 40_000_000
    finally:
        tracemalloc.stop()


def test_a_fence_inside_a_cell_is_part_of_the_prompt(save, texts):
    assert texts(save("a.csv", 'prompt\n"Fix:\n```\nid,text\n```"\n')) == ["Fix:\n```\nid,text\n```"]
    assert texts(save("a.txt", "```text\nHi\n```\n")) == ["Hi"]


BROKEN = [
    ("a.jsonl", JSONL + '{"prompt": "x"\n' + JSONL, "line 3: not valid JSON: Expecting ',' delimiter on line 4"),
    ("a.jsonl", JSONL + '{"prompt": "x', "line 3: not valid JSON: Unterminated string"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' occurs more than once"),
    ("a.jsonl", "", "no usable prompts"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.json", '[\n"a",\n"b"', "line 3: the file ends where ',' should follow"),
    ("a.json", '["a"]\n["b"]', "line 2: expected the end of the file"),
    ("a.json", '{"train": ["a"],\n"test": ["b"]}', "line 2: 'test' is a second list"),
    ("a.json", '{"columns": ["id", "prompt"], "data": [[0, "a"]]}', "line 1: the prompt is a list"),
    ("a.csv", CSV + "2,Tea, or coffee?\n", "line 5: the header has 2 cells, but this row has 3"),
    ("a.csv", "Title\n" + CSV + "and so on\n", "line 6: the header has 2 cells, but this row has 1"),
    ("a.csv", CSV + '2,"Open\n3,x\n', "line 5: a quoted cell is never closed"),
    ("a.csv", "prompt,Prompt\na,b\n", "line 1: there are several columns 'prompt'"),
    ("a.csv", "Title\nid;body\n1;a\n", "line 2: found no prompt column among 'id', 'body'"),
    ("a.csv", "id,body,kind\n1,Why?,question\n2,How?,question\n", "line 1: found no prompt column among 'id'"),
    ("a.csv", CSV + '2,"Shut" and open\n', "line 5: a quoted cell is never closed, or goes on"),
    ("a.csv", "prompt" + "," * 900_000 + "\nHi\n", "line 1: the row has more than the limit of 20,000 columns"),
    ("a.jsonl", json.dumps(dict.fromkeys(map(str, range(20_001)))), "line 1: the row has more than the limit"),
    ("a.csv", CSV.encode("utf-16")[:-1], "the text is not valid UTF-16"),
    ("a.csv", b"PK\x03\x04", "not text, but application/zip" if HAS_CHARDET_7 else "a.csv"),
    ("a.csv", "\n\n", "the table is empty"),
    ("a.txt", (b"fine" * 60 + b"\n") * 5000 + b"caf\xe9\n", "the text is not valid utf-8 near b'"),
    ("a.txt", "fine\nnot\0text\n", "is not text"),
    ("a.txt", JSONL, "line 1: this looks like JSON"),
    ("a.txt", SAME_PROMPTS["tabs.tsv"], "line 1: this looks like a table's header"),
    ("a.parquet", "not Parquet at all", "cannot be read as Parquet"),
    ("a.xlsx", "", "known format"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[cause for *_, cause in BROKEN])
def test_broken_file_is_refused_on_opening(save, refusal, name, content, cause):
    path = save(name, content)
    message = refusal(path)
    assert message.startswith(path)
    assert cause in message


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.txt", "Hi\n%s\n"), ("a.csv", 'prompt\n"%s"\n'), ("a.jsonl", '"Hi"\n"%s"\n'), ("a.json", '[\n"%s"]')],
)
def test_size_limit(save, texts, refusal, name, template):
    csv_limit = csv.field_size_limit()
    longest = "x" * (MAX_CHARACTERS - 2)
    assert texts(save(name, template % longest))[-1] == longest
    for size in (MAX_CHARACTERS + 1, 5 * MAX_CHARACTERS):
        assert "line 2: the row is longer than the limit of 1,000,000" in refusal(save(name, template % ("x" * size)))
    assert csv.field_size_limit() == csv_limit


def test_depth_limit(save, texts, refusal):
    def nested(depth):
        return save("a.jsonl", '{"prompt": "Hi", "meta": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert texts(nested(MAX_DEPTH)) == ["Hi"]
    for depth in (MAX_DEPTH + 1, 200_000):
        assert "line 1: the row is nested deeper than the limit of 32" in refusal(nested(depth))


def test_large_json_is_read_in_flat_memory_and_keeps_its_line_numbers(save, refusal):
    path = save("a.json", "[" + f'"{"x" * 100_000}",\n' * 300 + "oops]")
    tracemalloc.start()
    try:
        assert "line 301: not valid JSON" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 15_000_000  # half of the file
    finally:
        tracemalloc.stop()
