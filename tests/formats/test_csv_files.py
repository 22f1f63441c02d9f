import csv
import datetime
import gzip

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import DataError

CLEAN = "day,city,heat,count\n2024-01-05,Zürich,3.5,1200\n2024-02-13,Oslo,-1.25,7\n"
EXPECTED = {
    "day": [datetime.date(2024, 1, 5), datetime.date(2024, 2, 13)],
    "city": ["Zürich", "Oslo"],
    "heat": [3.5, -1.25],
    "count": [1200, 7],
}
GERMAN = "day;city;heat;count\n05.01.2024;Zürich;3,5;1.200\n13.02.2024;Oslo;-1,25;7\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "a.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        source = jb.Table(path, **options)
        return {name: values.tolist() for name, values in source.read(range(len(source))).items()}

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        CLEAN.strip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,\n  \n"),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("3.5", '"3,5"').replace("-1.25", '"-1,25"'),
        CLEAN.replace("2024-01-05", "1/5/2024").replace("2024-02-13", "2/13/2024"),
        "\ufeff" + CLEAN,
        "Weather\n\n" + CLEAN,
        "Weather,,,\nExported:,today,,\n,,,\n" + CLEAN,
        "# From the station, by hand\n" + CLEAN,
        "Wetter, 2024\n" + GERMAN,
        "sep=;\n" + GERMAN,
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize("separator", ",;\t")
def test_text_that_pythons_csv_module_wrote(read, tmp_path, separator):
    rng, pieces = np.random.default_rng(0), [*'ab,;\t"\n|', "NA"]
    texts = ["x" + "".join(rng.choice(pieces, rng.integers(9))) + "x" for _ in range(300)]
    with open(tmp_path / "written", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "text"), *enumerate(texts)])
    assert read((tmp_path / "written").read_bytes()) == {"n": list(range(300)), "text": texts}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("v\n1,5\n2,25\n", [1.5, 2.25]),
        ("v\nhello, you\n\nbye\nso\nlong\n", ["hello, you", "bye", "so", "long"]),
        ("v\nTRUE\nfalse\n", [True, False]),
        ("v\n1e3\n-inf\n+.5\n", [1000, -np.inf, 0.5]),
        ("v\n18446744073709551615\n1\n", [2**64 - 1, 1]),
        ("v\n99999999999999999999999\n1\n", ["99999999999999999999999", "1"]),
        ("v,n\nNA,1\nNone,2\n,3\nDE,4\n", ["NA", "None", "", "DE"]),
        ("v\n1/2/2024\n3/4/2024\n", ["1/2/2024", "3/4/2024"]),
        ("v\n10.0.0.1\n10.0.0.2\n", ["10.0.0.1", "10.0.0.2"]),
        ("v\n2024-01-05T10:00:00+01:00\n", [datetime.datetime(2024, 1, 5, 9)]),
        ("v\n13.01.2024 9:30\n", [datetime.datetime(2024, 1, 13, 9, 30)]),
        ('v\tn\n"Yes" he said\t1\n"no\t2\nfine"\t3\n', ['"Yes" he said', '"no', 'fine"']),
        ("v,n\n" + "1,1\n" * 3000 + "0.5,1\n", [1] * 3000 + [0.5]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_columns_type_suits_all_of_its_cells(read, content, expected):
    assert read(content)["v"] == expected


@pytest.mark.parametrize(
    ("content", "message", "remedy", "expected"),
    [
        ("v;n\n1,234;1\n", "decimals or for thousands", {"decimal": ","}, [1.234]),
        ('v,n\n"1,234",1\n', "decimals or for thousands", {"decimal": "."}, [1234]),
        ("1,2\n3,4\n", "seems to have no header", {"names": ["v", "n"]}, [1, 3]),
        ("v,2020,2021\n5,6,7\n", "pass skip_lines=0", {"skip_lines": 0}, [5]),
        ("Report\nv\n1\n2\n", "pass skip_lines", {"skip_lines": 1}, [1, 2]),
        ("v,n\n1,1\nNA,2\n", "no value in row 1", {"missing": {"v": -1}}, [1, -1]),
        ("v\n1\n\n3\n", "no value in row 1", {"missing": {"v": -1}}, [1, -1, 3]),
        ("v\n1\n2\n3 kg\n", "but '3 kg' in row 2", {"dtypes": {"v": str}}, ["1", "2", "3 kg"]),
        ("v,n,n\n1,2,3\n", "2 columns named 'n'", {"fields": ["v"]}, [1]),
        ("v\nZürich\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, ["Zürich"]),
    ],
)
def test_what_is_ambiguous_is_refused_with_a_remedy(read, content, message, remedy, expected):
    with pytest.raises(DataError, match=message):
        read(content)
    assert read(content, **remedy)["v"] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "2024-03-01,Rome,1\n", "Line 4 of .* has 3 cells, but the header has 4"),
        ("Title\n" + CLEAN.replace("Oslo", "Oslo, NO"), "Line 4 of .* has 5 cells"),
        ('n,text\n1,"open\n2,b\n3,c\n', "quote in row 0 .* is never closed"),
        ("name,n\na,1\nb,2\nTotal,3\n", "holds the totals"),
        ("day,n\n2024-01-01,1\n2024-01-02,1\nsoon,1\n", "holds dates, but 'soon' in row 2"),
        ("a,b,\n1,2,3\n", "Column 3 of .* has values, but no name"),
        ("a,b\n", "no rows"),
        ("a\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_broken_files_are_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_row_without_a_class(read):
    with pytest.raises(DataError, match="'y' has no value in row 1"):
        read("x,y\n1,a\n2,\n", label="y")
    assert read("x,y\n1,a\n2,\n", label="y", missing={"y": "other"})["label"] == [0, 1]


def test_files_that_pandas_wrote(read):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=50), "ok": True})
    assert read(frame.to_csv()) == read(frame.to_csv(sep=";", decimal=",")) == frame.to_dict("list")
    frame.index = pd.date_range("2024-01-01", periods=50)
    assert read(frame.to_csv())["index"] == frame.index.date.tolist()
