import sys
from xml.etree import ElementTree

import pytest

from forerun import ForerunError
from forerun.cli.plots import check_path, plot_bench


def test_task_names_stay_text(tmp_path):
    path = tmp_path / "bench.SVG"
    plot_bench(path, {"$\\bad$ <b>\x1b": 1.75, "code": 2.5}, [0.8, 0.6])
    texts = {text.strip() for text in ElementTree.parse(path).getroot().itertext()}
    assert {"$\\bad$ <b>", "1.75", "code", "2.50"} <= texts


def test_missing_glyphs_give_one_notice(tmp_path, caplog):
    plot_bench(tmp_path / "bench.png", {"日本語": 1.5}, [0.5])
    assert len([record for record in caplog.records if ".svg" in record.getMessage()]) == 1


def test_a_run_without_drafts_is_drawn(tmp_path):
    plot_bench(tmp_path / "bench.png", {}, [])
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pdf", ".png or .svg"), ("absent/a.png", "create the folder"), ("folder.png", "writable")],
)
def test_a_plot_that_cannot_be_written_is_refused(tmp_path, name, message):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(ForerunError, match=message):
        check_path(tmp_path / name)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ForerunError, match=r'pip install "\.\[analysis\]"'):
        check_path(tmp_path / "a.png")
