import json

import pytest

from selfspec.data import Prompt, open_prompts


def turn(role, content):
    return {"role": role, "content": content}


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SYSTEM, HI, HELLO, WHY, SO = (
    turn("system", "Be brief"),
    turn("user", "Hi"),
    turn("assistant", "Hello"),
    turn("user", "Why?"),
    turn("assistant", "So"),
)
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
ADD, RESULT = {"name": "add", "arguments": {"a": 1}}, turn("tool", "3")
CALL = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": ADD}]}
OPENAI_CALL = turn("assistant", None) | {"tool_calls": [{"function": ADD | {"arguments": '{"a": 1}'}}]}
SHAREGPT = [
    {"from": role, "value": text}
    for role, text in [("human", "Hi"), ("function_call", json.dumps(ADD)), ("observation", "3"), ("human", "Why?")]
]
BATCH = {"custom_id": "request-1", "method": "POST", "url": "/v1/chat/completions"}
WITH_TOOLS = Prompt((HI, CALL, RESULT, WHY), tools=(TOOL,))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Hi", Prompt((HI,))),
        ({"prompt": " Hi\r\n", "completion": "Hello"}, Prompt((HI,), "Hello")),
        ({" Question ": "Hi", "ANSWER": 42}, Prompt((HI,), "42")),
        ({"text": "Hi", "answer": {"span": [1, 2]}}, Prompt((HI,))),
        ({"turns": ["Hi", "Why?"], "category": "qa"}, Prompt((HI,), None, "qa")),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, Prompt((HI,), "Hello")),
        ({"instruction": "Hi", "input": float("nan")}, Prompt((HI,))),
        ({"instruction": "Add", "input": "1 2"}, Prompt((turn("user", "Add\n\n1 2"),))),
        ({"instruction": "Add", "context": "1 2"}, Prompt((turn("user", "Add\n\n1 2"),))),
        ({"System Prompt": "Be brief", "question": "Hi", "response": "Hello"}, Prompt((SYSTEM, HI), "Hello")),
        ({"messages": [SYSTEM, HI, HELLO, WHY, SO]}, Prompt((SYSTEM, HI, HELLO, WHY), "So")),
        ({"messages": [HI, HELLO, WHY]}, Prompt((HI, HELLO, WHY))),
        ({"messages": [turn("system", ""), turn("User", [{"type": "text", "text": "Hi"}])]}, Prompt((HI,))),
        ({"messages": json.dumps([HI, HELLO])}, Prompt((HI,), "Hello")),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "So"}]}, Prompt((HI,), "So")),
        ({"prompt": [HI], "completion": [HELLO]}, Prompt((HI,), "Hello")),
        ({"prompt": "[1, 2]"}, Prompt((turn("user", "[1, 2]"),))),
        ([HI, HELLO], Prompt((HI,), "Hello")),
        ({"messages": None, "prompt": "Why?", "images": []}, Prompt((WHY,))),
        ({"prompt": "", "question": "Why?"}, Prompt((WHY,))),
        ({"messages": repr([HI, HELLO])}, Prompt((HI,), "Hello")),
        ({"prompt": f"[{HI}\n {HELLO}]"}, Prompt((HI,), "Hello")),  # a numpy array, as pandas writes it
        ({"prompt": "Hi", "completion": repr([HELLO])}, Prompt((HI,), "Hello")),
        ({"instruction": "Add", "input": "1", "context": "2"}, Prompt((turn("user", "Add\n\n1\n\n2"),))),
        (
            {"instruction": "Why?", "history": [["Hi", "Hello"]], "system": "Be brief"},
            Prompt((SYSTEM, HI, HELLO, WHY)),
        ),
        ({"query": "Why?", "chat_history": json.dumps([HI, HELLO])}, Prompt((HI, HELLO, WHY))),
        ({"messages": [HI, CALL, RESULT, WHY], "tools": [TOOL]}, WITH_TOOLS),
        ({"messages": [HI, OPENAI_CALL, RESULT, WHY], "functions": [TOOL["function"]]}, WITH_TOOLS),
        ({"conversations": SHAREGPT, "tools": json.dumps([TOOL["function"]])}, WITH_TOOLS),
        (BATCH | {"body": {"model": "m", "messages": [SYSTEM, HI]}}, Prompt((SYSTEM, HI))),
        (BATCH | {"body": {"messages": [HI, OPENAI_CALL, RESULT, WHY], "tools": [TOOL]}}, WITH_TOOLS),
        (BATCH | {"body": {"prompt": "Hi"}}, Prompt((HI,))),
        (BATCH | {"body": {"instructions": "Be brief", "input": [HI]}}, Prompt((SYSTEM, HI))),
    ],
)
def test_shape(save, row, expected):
    assert list(open_prompts(save("a.jsonl", jsonl(row)))) == [expected]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"body": "Hi"}, "no prompt column among 'body'"),
        ({"prompt": "Hi", "Prompt": "Ho"}, "'prompt', 'Prompt' mean the same column"),
        ({"prompt": {"0": "Hi"}}, "is a dict, not text"),
        ({"prompt": ["Hi", "Ho"]}, "several prompts or the turns of one"),
        ({"prompt": "half \ud83d"}, "lone surrogate"),
        ({"messages": [turn("narrator", "Hi")]}, "role 'narrator' is unknown"),
        ({"messages": [{"content": "Hi"}]}, "no role"),
        ({"messages": [{"role": "user", "body": "Hi"}]}, "no 'content'"),
        ({"messages": "[{role: user}]"}, "not valid JSON"),
    ],
)
def test_broken_row_is_named(save, refusal, row, cause):
    message = refusal(save("a.jsonl", jsonl("Fine", row)))
    assert "a.jsonl, line 2: " in message
    assert cause in message


def test_skipped_rows_are_counted_once_by_reason(save):
    rows = [
        {"prompt": "Hi", "answer": "Hello"},
        {"prompt": "Hi"},
        {"prompt": " "},
        {"prompt": None},
        {"messages": [HELLO]},
        {"messages": [HI, SO], "tools": "a search engine"},
        {"messages": [HI, SO], "images": ["cat.png"]},
        {"messages": [HI | {"audio": "hi.wav"}, SO]},
        {"messages": [turn("user", [{"type": "image"}]), SO]},
    ]
    source = open_prompts(save("a.jsonl", jsonl(*rows)), need_answers=True)
    assert list(source) == list(source) == [Prompt((HI,), "Hello")]
    assert source.count == 1
    assert source.notes() == [
        "Skipped 1 row with no answer.",
        "Skipped 2 rows with an empty prompt.",
        "Skipped 1 row with no user turn.",
        "Skipped 1 row with tools that are not JSON objects.",
        "Skipped 3 rows with images or other media.",
    ]


def test_a_choice_of_column_is_told_and_can_be_overruled(save, texts, refusal):
    path = save("a.jsonl", jsonl({"text": "T", "instruction": "I", "input": "", "My Turns": ["M", "N"]}))
    assert texts(path) == ["I"]
    assert open_prompts(path).notes() == [
        "Took the prompts from 'instruction', not 'text'; --column picks another.",
        "Left out 'My Turns'. If the model should read that, add it to the prompt.",
    ]
    assert texts(path, column="text") == ["T"]
    assert texts(path, column="my_turns") == ["M"]
    assert "no column 'body' among 'text'" in refusal(path, column="body")


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"question": "Why?", "context": "A", "question_id": 7, "options": []}, "Left out 'context'."),
        ({"question": "Why?", "Choices": ["A", "B"], "passage_1": "C"}, "Left out 'Choices', 'passage_1'."),
        ({"prompt": "Why?", "history": "We met before."}, "Left out 'history'."),
        ({"messages": [SYSTEM, WHY], "system": "Be long"}, "Left out 'system'."),
        ({"prompt": "Fix", "code": "x", "source": "y", "grid": 1, "rowId": 2}, "Left out 'code', 'source', 'grid'."),
        ({"messages": [WHY | {"attachment": "a text"}]}, "Left out 'attachment'."),
        ({"instruction": "Add", "instances": ["1 2"]}, "Left out 'instances'."),
        ({"instruction": "Add", "input": "1", "instances": [{"input": "2"}]}, "Left out 'outer input'."),
        ({"custom_id": "a", "url": "/v1", "body": {"prompt": "Hi", "suffix": "Bye"}}, "Left out 'suffix'."),
        ({"turns": ["Why?", "How?"]}, "Took only the first turn"),
    ],
)
def test_whatever_is_not_used_is_named(save, row, note):
    (told,) = open_prompts(save("a.jsonl", jsonl(row, row))).notes()
    assert told.startswith(note)


INSTANCES = [{"input": "pear, fig", "output": "fig, pear"}, {"input": "", "output": "Which?"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl({"instruction": "Sort.", "instances": INSTANCES})),
        ("a.json", json.dumps({"instances": INSTANCES, "instruction": "Sort."})),
        ("a.json", jsonl({"instruction": "Sort.", "instances": {k: [i[k] for i in INSTANCES] for k in INSTANCES[0]}})),
        ("a.csv", f'instruction,instances\nSort.,"{INSTANCES}"\n'),
    ],
)
def test_each_instance_of_self_instruct_is_a_prompt(save, name, content):
    source = open_prompts(save(name, content), need_answers=True)
    expected = [Prompt((turn("user", "Sort.\n\npear, fig"),), "fig, pear"), Prompt((turn("user", "Sort."),), "Which?")]
    assert (list(source), source.count, source.notes()) == (expected, 2, [])


def test_what_stands_beside_a_list_of_rows_is_named(save):
    source = open_prompts(
        save("a.json", json.dumps({"Definition": "Sort.", "Instances": INSTANCES[:1], "Hint": "No"}))
    )
    assert source.notes()[0].startswith("Left out 'Definition', 'Hint'.")


def test_needing_answers_where_there_are_none(save, refusal):
    assert "leave out --keep-answers" in refusal(save("a.txt", "Hi\n"), need_answers=True)


def test_digest_follows_what_a_run_would_use(save):
    def digest(*rows, **options):
        return open_prompts(save("a.jsonl", jsonl(*rows)), **options).digest

    assert len({digest("a", "b"), digest("b", "a"), digest("ab"), digest("a")}) == 4
    yes, no = {"prompt": "a", "answer": "yes"}, {"prompt": "a", "answer": "no"}
    assert digest(yes) == digest(no) == digest("a")
    assert digest(yes, need_answers=True) != digest(no, need_answers=True)
