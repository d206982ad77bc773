import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forerun import textfile
from forerun.errors import ForerunError
from forerun.textfile import decode_text, read_lines, read_text

TEXT = "雨の東京 🌧️ is the title\n\n  of a café's song\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
)
def test_a_file_reads_like_the_clean_one(tmp_path, mark, encoding, newline):
    (tmp_path / "prompt").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "prompt") == "".join(read_lines(tmp_path / "prompt")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("title\n雨の東京".encode("shift_jis"), "line 2, byte 0x89.*Shift_JIS"),
        ("café au lait".encode("cp1252"), "line 1, byte 0xE9.*Windows-1252"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        ("雨の東京".encode("iso2022_jp"), "ISO-2022-JP"),
        (b"text\0", "NUL"),
        ("text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("café".encode("utf-16-be"), "UTF-16 without a byte-order mark"),
    ],
    ids=["shift_jis", "cp1252", "cut", "iso2022_jp", "nul", "unmarked", "unmarked with accent"],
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
    monkeypatch.setattr(textfile, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "big").write_bytes(b"a" * (1 << 20))
    assert len(read_text(tmp_path / "big")) == 1 << 20
    (tmp_path / "big").write_bytes(b"a" * (1 << 21))
    with pytest.raises(ForerunError, match="limit of 1 MiB"):
        read_text(tmp_path / "big")


ASCII = 'aZ9 {"\t\n\x1b'
JAPANESE = "雨の東京一\u3000、カ"  # two of these have a zero byte in UTF-16
repeatable = settings(derandomize=True, database=None, deadline=None)


@repeatable
@given(st.text(ASCII + JAPANESE + "éЖ€🌧", max_size=12))
def test_utf8_and_marked_text_reads_whatever_it_holds(text):
    assert decode_text(text.encode(), "file") == text
    for encoding in "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be":
        assert decode_text(f"\ufeff{text}".encode(encoding), "file") == text


@repeatable
@given(
    st.text(ASCII + JAPANESE + "é€", min_size=1, max_size=12),
    st.sampled_from(["shift_jis", "euc_jp", "iso2022_jp", "cp1252", "utf-32-le", "utf-32-be"]),
)
def test_other_encodings_are_refused_and_never_misread(text, encoding):
    data = text.encode(encoding, "ignore")
    assume(not data.isascii() or b"\x1b$" in data or b"\0" in data)
    with pytest.raises(ForerunError, match="Save it as UTF-8"):
        decode_text(data, "file")
