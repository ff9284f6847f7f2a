import sys

from quadroute.runtime.progress import track


def test_a_bar_keeps_out_of_a_pipe_even_when_colour_is_forced(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert list(track(range(3), "counting")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_on_a_terminal_its_label_stays_text(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(track(range(3), "[red]\x1b[2J")) == [0, 1, 2]
    assert "[red]\\x1b[2J" in capsys.readouterr().err
