from itertools import islice
from unittest import mock

from selfspec.chat.templates import ChatTemplate
from selfspec.data import open_prompts
from selfspec.heads.learning.recipe import Recipe
from selfspec.training.text_plans import TextPlanner
from tests import tiny


def test_a_process_tokenises_only_its_own_prompts_and_the_shares_make_up_the_whole(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("\n".join(f"Question {n}" for n in range(100)))
    planner = TextPlanner(ChatTemplate(tiny.make_tokenizer()), Recipe(), open_prompts(str(path)), False, 512)
    whole = list(islice(planner.training(0, 1, 0), 40))
    with mock.patch.object(planner, "_prompt", wraps=planner._prompt) as tokenise:
        for rank in range(4):
            assert list(islice(planner.training(rank, 4, 3), 7)) == whole[12 + rank :: 4]
    assert tokenise.call_count == 4 * 7
