import peft
import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

from selfspec.loading.base import load_base, load_tokenizer
from selfspec.loading.ends import named_ends
from selfspec.model import SelfSpecModel, ends_of
from tests import tiny

OTHER = tiny.EOS + 1


@pytest.mark.parametrize("file", ["generation config", "tokenizer", "none"])
def test_a_fine_tunes_own_files_add_to_its_bases_ends(file, model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    if file == "generation config":
        GenerationConfig(eos_token_id=[OTHER, tiny.EOS]).save_pretrained(tmp_path)
    if file == "tokenizer":
        tokenizer = tiny.make_tokenizer()
        tokenizer.eos_token = "<other>"
        tokenizer.save_pretrained(tmp_path)
    expected = (tiny.EOS,) if file == "none" else (tiny.EOS, OTHER)
    name = str(tmp_path)
    assert named_ends(load_base(name), load_tokenizer(name), name) == expected
    model = SelfSpecModel.from_pretrained(name)
    assert ends_of(model) == expected
    assert model.generation_config.eos_token_id == tiny.EOS
