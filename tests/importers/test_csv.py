import bz2
import csv
import gzip
import io
import random

import pandas as pd
import pyarrow as pa
import pytest

from objds import import_data
from objds.errors import ConfigError, DataError
from objds.importers.formats.csv.records import BadQuote, Dialect
from tests.importers.helpers import noted, values_of

CLEAN = "id,name,price,ok\n1,Zoë,1.5,true\n2,b c,1234.25,false\n3,,,true\n"
ROWS = {"id": [1, 2, 3], "name": ["Zoë", "b c", ""], "price": [1.5, 1234.25, None], "ok": [True, False, True]}
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "Excel's sep line": "sep=;\n" + SEMICOLONS,
    "title": "Prices, as of May\n\n" + SEMICOLONS,
    "padded title": "Prices,,,\nAs of,May,,\n,,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n2", "\n,,,\n \n\n2") + ",,,\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", ", "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "Excel's words": CLEAN.replace("true", "TRUE").replace(",,,", ",,#N/A,"),
    "gzip": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.fixture(params=[2**21, 7], ids=["one block", "many blocks"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr("objds.importers.formats.csv.parts._BLOCK_LETTERS", request.param)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(write, values, variant):
    assert values(write("a.csv", VARIANTS[variant])) == ROWS
    assert values.types == {"id": "int64", "name": "str", "price": "float64", "ok": "bool"}


@pytest.mark.usefixtures("_blocks")
def test_no_value_changes(write, values):
    columns = {
        "zip": (["01234", "12345"], None),
        "hex": (["0x10", "0x11"], None),
        "date": (["01/02/2024", "2024-01-02"], None),
        "country": (["NA", "DE"], None),
        "huge": (["1" + "0" * 20, "1"], None),
        "exact": ([str(2**53 + 1), "0.5"], None),
        "unsigned": ([str(2**64 - 1), "+1"], [2**64 - 1, 1]),
        "late": (["1", "2.5e3"], [1, 2500]),
        "lines": (['"a,\n\n""b"""', '5" disk'], ['a,\n\n"b"', '5" disk']),
    }
    lines = [list(columns), *zip(*(cells for cells, _ in columns.values()), strict=True)]
    path = write("a.csv", "\n".join(map(",".join, lines)))
    assert values(path) == {name: parsed or cells for name, (cells, parsed) in columns.items()}
    assert values(path, types={"zip": "int32", "late": "str"}, select=["zip", "late"]) == {
        "zip": [1234, 12345],
        "late": ["1", "2.5e3"],
    }


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1", "it has 1 cells"),
        (b"1,x,3", "it has 3 cells"),
        (b'1,"x', "a quote doesn't end"),
        (b'1,"x"y', "a quote doesn't end"),
        (b"1O,x", "'a' holds '1O', among numbers"),
        (b"a,b", "the header comes again"),
    ],
)
def test_a_bad_line_is_named(write, refused, line, cause):
    good = b"1,x\n" * 10
    refused(
        DataError,
        f"a.csv, line 16: {cause}",
        write("a.csv", b'Title\na,b\n1,"x\ny"\n\n' + good + line + b"\n" + good),
    )


def test_what_is_ambiguous_is_refused_and_the_advice_settles_it(write, advised, refused, values):
    assert advised("--decimal ,", write("a.csv", "a;b\n1.234;x\n"))["a"] == [1234]
    assert advised(r"--decimal \.", write("a.csv", 'a,b\n"1,234",x\n'))["a"] == [1234]
    assert advised("--type a=str", write("a.tsv", "a\tb\n1,2\tx\n"))["a"] == ["1,2"]
    assert advised("--type a=str", write("a.csv", "a,b\n$5,x\n7%,y\n"))["a"] == ["$5", "7%"]
    assert advised("--header 0", write("a.csv", "1.5,x\n2.5,y\n")) == {
        "column_1": [1.5, 2.5],
        "column_2": ["x", "y"],
    }
    assert advised("--header 1", write("a.csv", "0,1\n5,6\n")) == {"0": [5], "1": [6]}
    assert advised("--encoding cp1252", write("a.csv", CLEAN.encode("cp1252"))) == ROWS
    assert advised("--encoding utf-16", write("a.csv", CLEAN.encode("utf-16"))) == ROWS
    refused(DataError, r"nulls in \['a'\], first at line 4", write("a.csv", "a,b\n1,x\n\n,y\n"), refresh=True)
    assert advised("--mask a", "a.csv") == {"a": [1, 0], "a_valid": [True, False], "b": ["x", "y"]}
    refused(DataError, "--separator", path := write("a.csv", "a,b;c\nd,e;f\n"))
    assert values(path, separator=";") == {"a,b": ["d,e"], "c": ["f"]}
    assert advised("--header 2", write("b.csv", "Title\na;b\nc;d\n")) == {"a": ["c"], "b": ["d"]}
    refused(DataError, "line 1: several columns are named 'a'", write("a.csv", "a,a\n1,2\n"))
    refused(ConfigError, "encoding is the name", path, encoding="hex")


def test_headers_and_single_columns(write, values):
    assert values(write("a.csv", ",a\n0,x\n")) == {"column_1": [0], "a": ["x"]}
    assert values(write("a.csv", "land,2019,people\nDE,1,2\n")) == {
        "land": ["DE"],
        "2019": [1],
        "people": [2],
    }
    assert values(write("a.csv", 'text\n"a, b"\n\nc; d\n""\n')) == {"text": ["a, b", "c; d", ""]}
    assert noted(values.report, "Empty rows")
    assert values(write("a.csv", "a,b\n")) == {"a": [], "b": []}
    assert values(write("a.csv", f'a,b\n"{"x" * 200_000}",1\n'))["a"] == ["x" * 200_000]


def test_files_and_appends_share_their_types(write, values, config, tmp_path, refused):
    write("in/1.csv", "a,b\n1,2\n")
    write("in/2.csv.gz", gzip.compress(b"b;a\nx;0,5\n"))
    write("in/3.csv", "")
    assert values(tmp_path / "in") == {"a": [1, 0.5], "b": ["2", "x"]}
    import_data(tmp_path / "in" / "1.csv", config, again=True)
    assert values_of(config) == {"a": [1, 0.5, 1], "b": ["2", "x", "2"]}
    refused(DataError, "Can't read .*cut.csv.gz", write("cut.csv.gz", gzip.compress(CLEAN.encode())[:-9]))
    refused(DataError, "Can't read .*cut.csv.zst", write("cut.csv.zst", VARIANTS["zstd"][:-3]))


@pytest.mark.parametrize("spaced", [False, True])
def test_cells_are_those_of_the_csv_module(spaced):
    generator, dialect = random.Random(0), Dialect(",", spaced=spaced)
    for _ in range(3000):
        text = "".join(generator.choices(['"', '"', ",", "a", " ", "\n", "\r\n"], k=generator.randrange(12)))
        file = io.StringIO(text, newline="")
        block, sound = dialect.whole_records(file.readline(), file)
        ours = (cells for cells, _ in dialect.records(io.StringIO(block, newline="")))
        try:
            theirs = list(csv.reader(io.StringIO(block, newline=""), skipinitialspace=spaced, strict=True))
        except csv.Error:
            assert sound < len(block), text
            with pytest.raises(BadQuote):
                list(ours)
        else:
            assert (list(ours), sound) == (theirs, len(block)), text


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_pandas_writes(tmp_path, values, separator, quoting):
    for texts in (["a", '"b"', 'c "d'], ["a\nb", "c\r\n\r\nd", ""], ["a,b", "c\td", " e "]):
        columns = {"n": [1, 2, 3], "text": texts, "m": [4, 5, 6]}
        pd.DataFrame(columns).to_csv(tmp_path / "a.csv", sep=separator, quoting=quoting, index=False)
        assert values(tmp_path / "a.csv") == columns


@pytest.mark.usefixtures("_blocks")
def test_quotes_that_are_text(write, values, advised):
    def saved(texts, separator="\t"):
        rows = [("n", "text", "m"), *((str(n), text, "1") for n, text in enumerate(texts))]
        return write("a.csv", "".join(separator.join(row) + "\n" for row in rows))

    for texts in (["fine", '"Dune" was long', 'a 27" screen'], ['"Yes"', '"no end', "b"]):
        assert values(saved(texts))["text"] == texts and noted(values.report, "enclose no cell")
        assert advised("--quote none", saved(texts, ","))["text"] == texts
    speech = ["Well.", '"It was late.', "Nobody came.", 'We left."']
    for separator in "\t,":
        assert advised("--quote none", saved(speech, separator))["text"] == speech
        assert len(advised("--quote double", saved(speech, separator))["text"]) == 2
    assert advised("--quote none", saved(['"Yes"']))["text"] == ['"Yes"']
    assert advised("--quote none", write("a.tsv", "text\n" + "\n".join(speech)))["text"] == speech
    assert values(saved(['"Yes"'], ","))["text"] == ["Yes"]


def test_a_header_with_an_empty_cell_may_be_a_title(write, advised):
    for cells, column in (["pos", "neg"], ["pos", "neg"]), (["1", "0"], [1, 0]):
        path = write("a.csv", "text,\ngood,{}\nbad,{}\n".format(*cells))
        assert advised("--header 1", path) == {"text": ["good", "bad"], "column_2": column}
    assert advised("--header 2", write("a.csv", "Films,\ntext,mood\ngood,pos\n")) == {
        "text": ["good"],
        "mood": ["pos"],
    }


def test_bytes_that_are_no_text_are_shown(write, refused):
    refused(
        DataError,
        r"a.csv is not UTF-8 text, at b'.*Zo.xeb.*--encoding",
        write("a.csv", CLEAN.encode("cp1252")),
    )
    refused(DataError, "a.csv", write("a.csv", CLEAN.encode("utf-16-le").replace(b"\xeb", b"e")))
