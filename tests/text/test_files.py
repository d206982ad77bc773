import pytest

from forerun.errors import ForerunError
from forerun.text import files
from forerun.text.files import decode_text, read_text

TEXT = "雨の東京 🌧️ is the title\n\n  of a café's song\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_a_file_reads_like_the_clean_one(tmp_path, mark, encoding, newline):
    (tmp_path / "prompt").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "prompt") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("title\n雨の東京".encode("shift_jis"), "line 2, byte 0x89.*Shift_JIS"),
        ("café au lait".encode("cp1252"), "line 1, byte 0xE9.*Windows-1252"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        (b"text\0", "NUL"),
        (bytes(64), "NUL"),
    ],
    ids=["shift_jis", "cp1252", "cut", "nul", "zeros"],
)
def test_what_cannot_be_read_with_certainty_is_refused(data, cause):
    with pytest.raises(ForerunError, match=f"^prompt.txt .*{cause}.*Save it as UTF-8"):
        decode_text(data, "prompt.txt")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No such file"), ("", "directory"), ("\0", "not a file name")]
)
def test_a_path_that_is_no_file(tmp_path, name, cause):
    with pytest.raises(ForerunError, match=cause):
        read_text(tmp_path / name)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "big").write_bytes(b"a" * (1 << 20))
    assert len(read_text(tmp_path / "big")) == 1 << 20
    (tmp_path / "big").write_bytes(b"a" * (1 << 21))
    with pytest.raises(ForerunError, match="limit of 1 MiB"):
        read_text(tmp_path / "big")
