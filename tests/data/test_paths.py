import subprocess
import sys
from pathlib import Path

from selfspec.data import open_prompts


def test_folder_is_read_in_name_order(tmp_path, save, texts):
    save("b/c.csv", "question\nThird\n")
    save("b.txt", "Second\n")
    save("a.jsonl", '{"prompt": "First"}\n')
    for name in ("README.txt", "notes.md", ".cache/x.txt", "__MACOSX/y.txt"):
        save(name, "Not a prompt\n")
    assert texts(str(tmp_path)) == ["First", "Second", "Third"]
    assert open_prompts(str(tmp_path)).notes() == ["Ignored files that are not prompt data: 'README.txt', 'notes.md'."]


def test_folder_with_splits(tmp_path, save, texts, refusal):
    for name in ("train-0.txt", "train/1.txt", "my_test.txt", "latest.txt"):
        save(name, name + " prompt")
    folder = str(tmp_path)
    assert texts(folder) == ["train-0.txt prompt", "train/1.txt prompt"]
    assert open_prompts(folder).notes() == ["Read only the files of the split 'train'; --split picks another."]
    assert texts(folder, split="test") == ["my_test.txt prompt"]
    assert "no file is named for the split 'dev'" in refusal(folder, split="dev")


def test_empty_folder(tmp_path, refusal):
    assert "holds no data files" in refusal(str(tmp_path))


def test_options_that_do_not_apply_are_errors(tmp_path, save, refusal):
    path = save("a.txt", "Hi\n")
    assert "--split applies to" in refusal(path, split="train")
    assert "--data-config applies to" in refusal(path, config="en")
    assert "--data-config applies to" in refusal(str(tmp_path), config="en")
    assert "--column body cannot apply" in refusal(path, column="body")


def test_mistyped_file_gets_a_suggestion(tmp_path, save, refusal, monkeypatch):
    save("prompts.txt", "Hi\n")
    monkeypatch.chdir(tmp_path)
    expected = "promts.txt: there is no such file or folder (did you mean prompts.txt?). Check the path."
    assert refusal("promts.txt") == expected
    assert "is empty" in refusal("")


def test_file_that_changes_after_the_check(save):
    source = open_prompts(save("a.txt", "Hi\n"))
    save("a.txt", "Hi\nMore\nhalf a \0 line")
    assert [prompt.messages[0]["content"] for prompt in source] == ["Hi", "More"]
    assert "a.txt' changed while in use" in source.notes()[0]


def test_reading_a_file_imports_nothing_heavy(save):
    script = (
        "import sys; from selfspec.data import open_prompts; open_prompts(sys.argv[1]);"
        "assert not {'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, save("a.txt", "Hi\n")], check=True, cwd=Path(__file__).parents[2])
