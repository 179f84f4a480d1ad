"""Files as NumPy and text editors write them give the right stream of tokens, or a clear error."""

import codecs
import io

import numpy
import pytest
from harness.programs import tool

# Long enough that characters of every width straddle the blocks in which files are read.
TEXT = "Zeile eins\r\nzwei é\u2028漢 🙂\n\n" * 9000 + "no last newline"
END = 256


@pytest.fixture
def read(tmp_path):
    """read(name, contents): the tokens of such a file, or with status=2 the message."""

    def read(name, contents, vocabulary=300, status=0):
        (tmp_path / name).write_bytes(contents)
        arguments = ["bytes", "", vocabulary, 2, tmp_path / "cache", tmp_path / name]
        result = tool("print_tokens", *arguments, status=status)
        return result.stderr if status else [int(word) for word in result.stdout.split()]

    return read


def npy(values, dtype, version=None):
    file = io.BytesIO()
    numpy.lib.format.write_array(file, numpy.array(values, dtype), version)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_every_encoding_gives_the_same_tokens(read, mark, encoding):
    assert numpy.array_equal(read("a.txt", mark + TEXT.encode(encoding)), [*TEXT.encode(), END])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_every_integer_type_is_read(read, order, kind):
    values = [n for n in (0, 1, 127, 255, 258, 65535, 65536, 69999) if n <= numpy.iinfo(kind).max]
    assert read("a.NPY", npy(values, order + kind), 70000) == values


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions_are_read(read, version):
    assert read("a.npy", npy([5, 6, 7], "u2", version)) == [5, 6, 7]


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65536, "uint16"), (65537, "uint32")])
def test_numpy_reads_the_cached_tokens(read, tmp_path, vocabulary, dtype):
    read("a.txt", b"hi", vocabulary)
    (path,) = (tmp_path / "cache").glob("*.npy")
    assert (numpy.load(path).dtype, numpy.load(path).tolist()) == (dtype, [*b"hi", END])


BAD_FILES = {
    "latin.txt": (b"line\n" * 20000 + b"caf\xe9 x", ", line 20001 (byte 100003): not valid UTF-8"),
    "cut.txt": ("a\n漢".encode()[:-1], ", line 2 (byte 2): not valid UTF-8"),
    "binary.txt": (b"a\n\nb\0", ", line 3 (byte 4): a NUL byte"),
    "unmarked.txt": ("ab".encode("utf-16-le"), ", line 1 (byte 1): a NUL byte"),
    "odd.txt": ("ab".encode("utf-16")[:-1], ", line 1 (byte 4): broken or cut-off UTF-16"),
    "half.txt": ("a🙂".encode("utf-16")[:-2], ", line 1 (byte 4): broken or cut-off UTF-16"),
    "wide.txt": ("ab".encode("utf-32"), " is in UTF-32"),
    "empty.txt": (b"", " is empty"),
    "mark.txt": (codecs.BOM_UTF8, " is empty"),
    "rows.JSONL": (b'{"text": "a"}\n', ": .jsonl files are not supported"),
    "a.txt.gz": (b"text", ": .gz files are not supported"),
    "train.Bin": (b"text", ": .bin files are not supported"),
    "empty.npy": (b"", " is empty"),
    "none.npy": (npy([], "i4"), " is empty"),
    "one.npy": (npy([1], "i4"), " gives one token, so there is no target"),
    "text.npy": (b"1 2 3", " is not a .npy file"),
    "header.npy": (npy([1, 2], "i4")[:40], " is cut off"),
    "damaged.npy": (npy([1, 2], "i4").replace(b"shape", b"sh4pe"), " has a damaged header"),
    "cut.npy": (npy([1, 2, 3], "i4")[:-1], " is cut off at byte 139: it holds 2 of its 3 tokens"),
    "twice.npy": (npy([1, 2], "i4") * 2, " has 136 bytes after the 2 tokens"),
    "real.npy": (npy([1, 2], "<f4"), " holds values of type '<f4'"),
    "table.npy": (npy([[1, 2], [3, 4]], "i4"), " has the shape (2, 2)"),
    "scalar.npy": (npy(1, "i4"), " has the shape ()"),
    "negative.npy": (npy([1, -100], ">i2"), ": the token at offset 1 is -100"),
    "wraps.npy": (npy([1, 2**32 + 1], "u8"), ": the token at offset 1 is 4294967297"),
    "beyond.npy": (
        npy([299] * 200_000 + [300], "u2"),
        ": the token at offset 200000 is 300, but the model's vocabulary has 300 tokens",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_place_and_the_cause(read, tmp_path, name):
    contents, words = BAD_FILES[name]
    assert name + words in read(name, contents, status=2)
    assert not list(tmp_path.glob("cache/*"))


def test_text_that_the_model_has_no_token_for_is_refused(read):
    assert "a.txt: the token at offset 1 is 195" in read("a.txt", "aé".encode(), 128, status=2)
    assert "a.txt: the end token at offset 1 is 256" in read("a.txt", b"a", 256, status=2)
