"""No command replaces a file unasked, or leaves half of one."""

import json
import os
from pathlib import Path

import pytest

from onchip._tools.files import OutputFile
from onchip.cli import main

SAMPLE = Path(__file__).parents[3] / "examples/data/smollm2.safetensors"
BENCH = "bench --seq 32 --heads 1 --device cpu --peers none --rounds 1"
WRITERS = [
    f"run {SAMPLE} --device cpu --output",
    *(f"{command} {flag}" for command in ("explain --device h100", BENCH) for flag in ("--json", "--plot")),
]


@pytest.fixture
def precious(tmp_path, monkeypatch):
    monkeypatch.setattr("onchip._tools.bench.machine._matmul_flops", lambda *_: 1e11)
    path = tmp_path / "precious.svg"
    path.write_text("precious")
    return path


@pytest.mark.parametrize("command", [*WRITERS, "probe --json", "probe --plot"])
def test_a_file_is_not_replaced_unasked(command, precious, capsys):
    assert main([*command.split(), str(precious)]) == 1
    printed = capsys.readouterr()
    assert (printed.out, precious.read_text()) == ("", "precious")
    assert "--force" in printed.err


@pytest.mark.parametrize("command", WRITERS)
def test_force_replaces_a_file_whole_or_not_at_all(command, precious, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    arguments = [*command.split(), str(precious), "--force"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert main(arguments) == 1
    assert precious.read_text() == "precious"
    assert main(arguments) == 0
    assert precious.stat().st_size > 100
    assert list(precious.parent.iterdir()) == [precious]


@pytest.mark.parametrize("command", ["bench --from", "explain --model", "explain --probe"])
def test_not_even_force_replaces_an_input(command, precious, capsys):
    assert main([*command.split(), str(precious), "--json", str(precious), "--force"]) == 1
    assert "is the input" in capsys.readouterr().err


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    output = OutputFile(tmp_path / "late", force=False)
    output.path.write_text("precious")
    with pytest.raises(FileExistsError):
        output.write(b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_link_and_the_permissions_survive(precious):
    precious.chmod(0o600)
    link = precious.with_name("link")
    link.symlink_to(precious)
    OutputFile(link, force=True).write(b"new")
    assert (link.is_symlink(), precious.read_text(), precious.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_pipe_gets_one_document_without_force(precious):
    reader, writer = os.pipe()
    sweep = BENCH.replace("--seq 32", "forward --sweep --steps 8:16:8")
    assert main([*sweep.split(), "--json", f"/dev/fd/{writer}"]) == 0
    os.close(writer)
    with open(reader) as pipe:
        assert len(json.load(pipe)["suites"]["forward by length"]["results"]) == 2
