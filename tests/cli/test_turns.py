"""Typing into `selfspec chat` at a terminal."""

import io
from unittest import mock

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from selfspec.cli.conversation import read_turns

UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


@pytest.fixture
def type_in():
    with create_pipe_input() as keyboard, create_app_session(keyboard), mock.patch("sys.stdin"):
        turns = read_turns()

        def type_in(keys):
            keyboard.send_text(keys)
            return next(turns, None)

        yield type_in


def test_a_paste_of_several_lines_is_one_turn(type_in):
    assert type_in("\x1b[200~  if a:\r\n\r\n    b()\r\n\x1b[201~\r") == "  if a:\n\n    b()"
    assert type_in(f"One{ALT_ENTER}two\r") == "One\ntwo"


def test_an_earlier_turn_is_recalled(type_in):
    assert [type_in(keys) for keys in ("One\r", "Two\r", f"{UP}{UP} more\r")] == ["One", "Two", "One more"]


def test_ctrl_c_drops_a_line_and_ctrl_d_leaves(type_in):
    assert type_in(f"Never mind{CTRL_C} \rHi\r") == "Hi"
    assert type_in(CTRL_D) is None


def test_a_command_never_reaches_the_model(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("/help\n/halp\n//help\n/clear\n/etc/hosts\n/no_think\n/bye\nHi\n"))
    assert list(read_turns()) == ["/help", None, "/etc/hosts", "/no_think"]
    messages = capsys.readouterr().err
    assert "start over" in messages and "/halp is no command" in messages
