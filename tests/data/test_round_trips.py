import csv
import io
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from selfspec.data import open_prompts
from selfspec.errors import SelfSpecError
from tests.data.test_formats import HAS_CHARDET_7

seeded = settings(
    derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
prompts = st.lists(
    st.text("ab é語😀\u2028\n\t,;|\"'\\{}[]:", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", *(["utf-16-le"] if HAS_CHARDET_7 else [])])
line_ends = st.sampled_from(["\n", "\r\n"])


@seeded
@given(prompts, encodings, line_ends, st.sampled_from(",;\t|"), st.sampled_from(["", "Our data, May\n\n"]))
def test_tables(save, texts, written, encoding, line_end, delimiter, title):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, lineterminator="\n").writerows([("ID", " Prompt"), *enumerate(written)])
    assert texts(save("a.csv", (title + table.getvalue()).replace("\n", line_end).encode(encoding))) == written


@seeded
@given(prompts, encodings, line_ends, st.booleans(), st.booleans())
def test_json(save, texts, written, encoding, line_end, escaped, as_list):
    rows = [json.dumps({"messages": [{"role": "user", "content": text}]}, ensure_ascii=escaped) for text in written]
    content = f"[{f',{line_end}'.join(rows)}]" if as_list else line_end.join(rows)
    assert texts(save("a.json", content.encode(encoding))) == written


@seeded
@given(st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.txt"]), st.integers(0, 70), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name(save, name, position, damage):
    sound = b'{"data": [{"messages": [{"role": "user", "content": "Hi"}]}], "n": 1}'
    if name == "a.csv":
        sound = b'id,prompt,answer\n1,"Tea, or coffee?",Tea\n2,"Two\nlines",Yes\n3,Why,So\n'
    path = save(name, sound[:position] + damage + sound[position + 1 :])
    try:
        source = open_prompts(path)
    except SelfSpecError as error:
        assert str(error).startswith(path)
    else:
        assert source.count == len(list(source)) > 0
