"""tools/perplexity.py, on one short window of the example's story."""

import runpy
from pathlib import Path

import pytest

from pretrained import model_folder

ROOT = Path(__file__).parents[3]
TOOL = runpy.run_path(str(ROOT / "tools/perplexity.py"))


def run(*flags):
    story = str(ROOT / "examples/data/prompt.txt")
    TOOL["main"]([story, "--model", model_folder(TOOL["MODEL"]), "--device", "cpu", *flags])


def test_every_mode_has_its_own_figure_near_that_of_16_bits(capsys):
    run("--windows", "1", "--length", "256")
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[1:]]
    found = {name: float(figure) for name, figure, _ in rows}
    assert list(found) == list(TOOL["modes"]({}))
    assert 1 < found["BF16"] < 200  # of 49,152 tokens
    assert all(figure == pytest.approx(found["BF16"], rel=0.1) for figure in found.values())
    assert len(set(found.values())) == len(found)


def test_a_text_that_is_too_short_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("--windows", "1000")
    assert "1000 windows and one for k_offset need" in capsys.readouterr().err
