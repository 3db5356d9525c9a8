"""How the command line is read, and what a mistake in it gets."""

import sys

import pytest

from safeort._cli import _parse, everywhere, main

from support.models import add


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs in this process, so `exec` installs nothing, and must not get as far as a program."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFEORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("warnings.showwarning", None)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "m.onnx").write_bytes(add(1))

    def cli(line):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    cli.installed = []
    monkeypatch.setattr(everywhere, "install", lambda settings, **_: cli.installed.append(settings))
    return cli


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("exec -m .x", "full name"),
        ("exec -m sys", "no Python code"),
        ("exec .", "no __main__.py"),
        ("exec --initializer nope .", "MODULE:FUNCTION"),
        ("run m.onnx --shape x=a", "whole numbers, as in x=1,3"),
    ],
)
def test_a_mistake_is_a_usage_error(cli, line, words):
    code, text = cli(line)
    assert code == 2 and words in text


@pytest.mark.parametrize(
    ("options", "isolated"),
    [
        ("--retries 1", True),
        ("--retries 0", False),
        ("--isolated=auto --retries 1", "auto"),
        ("--isolated auto --retries 1", "auto"),
    ],
)
def test_what_exec_isolates(cli, options, isolated):
    cli(f"exec {options} .")
    assert [settings["isolated"] for settings in cli.installed] == [isolated]


def test_a_program_may_be_called_auto(cli, tmp_path):
    assert _parse(["exec", "-m", "--isolated", "auto"]).program == ["auto"]
    (tmp_path / "auto").touch()
    assert _parse(["exec", "--isolated", "auto", "x"]).program == ["auto", "x"]


@pytest.mark.parametrize("line", ["run m.onnx --isolated=auto", "run --isolated auto m.onnx"])
def test_run_takes_auto(cli, line):
    code, text = cli(line)
    assert code == 0 and "on cpu, in-process" in text
