"""--answer-column"""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from selfspec.data import open_prompts


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def table(request, save):
    def table(*rows):
        if request.param == "jsonl":
            return save("a.jsonl", "\n".join(map(json.dumps, rows)))
        if request.param == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path := save("a.parquet", b""))
            return path
        csv.writer(text := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])
        return save("a.csv", text.getvalue().encode("utf-8-sig"))

    return table


@pytest.mark.parametrize("name", ["Agent Reply", "context", "system", "prompt"])
def test_the_named_column_is_the_answer_and_nothing_else(table, name):
    rows = [{"instruction": "Help", "output": "No", name: reply} for reply in ("Yes", "")]
    source = open_prompts(table(*rows), answer_column=name.lower().replace(" ", "_"), need_answers=True)
    assert [(prompt.messages, prompt.answer) for prompt in source] == [(({"role": "user", "content": "Help"},), "Yes")]
    assert source.notes() == ["Skipped 1 row with no answer."]


@pytest.mark.parametrize("name", [None, "replay"])
def test_a_refusal_lists_the_columns(table, refusal, name):
    message = refusal(table({"prompt": "Help", "reply": "Yes"}), answer_column=name, need_answers=True)
    assert "Give --answer-column one of 'prompt', 'reply'" in message


def test_it_may_hold_a_conversation_and_wins_over_the_prompts_own(save):
    asked = {"role": "user", "content": "Help"}
    row = {name: [asked, {"role": "assistant", "content": name}] for name in ("messages", "chosen")}
    assert [p.answer for p in open_prompts(save("a.jsonl", json.dumps(row)), answer_column="chosen")] == ["chosen"]


def test_where_it_cannot_apply(save, refusal):
    assert "--answer-column reply cannot apply" in refusal(save("a.txt", "Help"), answer_column="reply")
    assert "both name" in refusal(save("a.csv", "body\nHelp"), column="body", answer_column="Body")
