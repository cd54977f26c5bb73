"""What a few probe conversations tell of a template: its ends of turn, its reasoning and its switches."""

import pytest
import torch

from selfspec.chat.reading import functions_of, text_of
from selfspec.chat.templates import ChatTemplate
from tests import tiny

QUESTION = [{"role": "user", "content": "Sum?"}]


def template_of(assistant, prompt="", user="<s>u:{{ m.content }}</s>", tokens=()):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + assistant + "{% else %}" + user + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}" + (prompt or "<s>a:") + "{% endif %}"
    )  # fmt: skip
    return ChatTemplate(tokenizer)


def read(template, tokens, prompt, functions=None):
    reader = template.reader(prompt, functions)
    pieces = []
    for token in tokens:
        pieces += [] if reader.is_cut else reader.add(token)
    pieces += reader.end()
    return text_of(pieces, "reasoning_content"), text_of(pieces, "content"), functions_of(pieces)


def ends(template):
    return template.tokenizer.convert_ids_to_tokens(template.ends), template.spelled_ends


def test_the_end_of_a_turn_is_a_token_or_else_words():
    assert ends(template_of("<s>a:{{ m.content }} <|eot|></s>", tokens=["<|eot|>"])) == (["<|eot|>"], [])
    assert ends(template_of("<s>a:{{ m.content }}<|eot|>")) == ([], ["<|eot|>"])
    opens_the_next = template_of("<s>a:{{ m.content }}", user="<|user|>{{ m.content }}", tokens=["<|user|>"])
    assert ends(opens_the_next) == (["<|user|>"], [])
    transcript = template_of("Bot: {{ m.content }}\n\n", "Bot:", "User: {{ m.content }}\n\n")
    assert ends(transcript) == ([], ["\n\nUser:"])
    assert read(transcript, transcript.tokenizer.encode("Four.\n\nUser: And"), "")[1] == "Four."


def thinking(layout):
    thoughts = layout.replace("THOUGHT", "{{ m.reasoning_content }}")
    return "<s>a:{% if m.reasoning_content %}" + thoughts + "{% endif %}"


@pytest.mark.parametrize(
    ("assistant", "prompt", "reply", "closing"),
    [
        (thinking("<think>\nTHOUGHT\n</think>\n"), "", "<think>\nHm.\n</think>\nFour.", "\n</think>\n"),
        (thinking("<think>THOUGHT</think>"), "<s>a:<think>", "Hm.</think>Four.", "</think>"),
        (thinking("<muse>THOUGHT</muse>\n"), "", "<muse>Hm.</muse>\nFour.", "</muse>\n"),
        (thinking("THOUGHT\n[DONE]\n"), "<s>a:My steps:\n", "Hm.\n[DONE]\nFour.", "\n[DONE]\n"),
        (thinking("<|mind|>THOUGHT<|cut|>") + "<|say|>", "", "<|mind|>Hm.<|cut|><|say|>Four.", "<|cut|>"),
        ("<s>a:{# <think> #}", "", "<think>\nHm.\n</think>\n\nFour.", "\n</think>\n\n"),
        (
            "<s>a:",
            "<s>a:{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}",
            "<think>\nHm.\n</think>\nFour.",
            "\n</think>\n",
        ),
    ],
)
def test_reasoning_is_read_written_and_closed_as_the_template_does(assistant, prompt, reply, closing):
    template = template_of(assistant + "{{ m.content }}</s>", prompt, tokens=["</think>", "<|cut|>"])
    tokenizer = template.tokenizer
    chat = template.render(QUESTION)
    assert read(template, tokenizer.encode(reply), chat.text) == ("Hm.", "Four.", [])
    assert template.encode_reply(chat, {"content": "Four.", "reasoning_content": "Hm."}) == tokenizer.encode(reply)

    # A model that would say "x" for ever gets two tokens, of which the first may be whitespace.
    start = reply.partition("Hm.")[0]
    budget = template.budget(chat.text, None, tokens=2 + start.endswith("\n"))
    written = []
    for wish in tokenizer.encode(start + "x" * 20):
        scores = torch.eye(len(tokenizer))[[wish]]
        written.append(int(budget(torch.tensor([[0, *written]]), scores).argmax()))
    assert tokenizer.decode(written).startswith(f"{start}xx{closing}x")


def test_a_second_reasoning_and_a_stray_closing_are_no_part_of_the_answer():
    template = template_of("<s>a:{{ m.content }}</s>")
    twice = "<think>Hm.</think>\n<think>\n\n</think>\nFour."
    assert read(template, template.tokenizer.encode(twice), "") == ("Hm.", "Four.", [])
    assert read(template, template.tokenizer.encode("</think>Four."), "") == ("", "Four.", [])


def test_a_marker_that_also_ends_the_reasoning_does_not_end_the_turn():
    layout = thinking("<|mind|>THOUGHT<|cut|>") + "{{ m.content }}<|cut|><|done|>"
    assert ends(template_of(layout, tokens=["<|cut|>", "<|done|>"])) == (["<|done|>"], [])


def test_only_a_variable_that_changes_the_prompt_is_a_switch():
    plain = "<s>a:{{ m.content }}</s>"
    assert template_of(plain, "<s>a:{% if thinking %}Hm{% endif %}").variables_for("none") == {"thinking": False}
    assert template_of(plain, "<s>a:{{ reasoning_effort }}").variables_for("max") == {"reasoning_effort": "high"}
    assert template_of("{% if m.thinking is defined %}{% endif %}" + plain).variables_for("high") == {}


def test_a_kept_reply_has_real_markers_around_text_that_stays_text():
    template = template_of("<s>a:{# <think> #}{{ m.content }}</s>", tokens=["<think>", "</think>"])
    chat = template.render(QUESTION)
    call = {"function": {"name": "add", "arguments": {"a": "</s>"}}}
    tokens = template.encode_reply(chat, {"content": "<think>Hm.</think> Say </think>.", "tool_calls": [call]})
    assert template.tokenizer.convert_ids_to_tokens([token for token in tokens if token > 255]) == [
        "<think>",
        "</think>",
    ]
    assert read(template, tokens, chat.text, {"add": {}})[::2] == ("Hm.", [call["function"]])
