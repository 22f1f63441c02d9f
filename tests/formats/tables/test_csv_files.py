import ast
import csv
import datetime
import gzip
import io
import re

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
    def read(content, name="a.csv", **options):
        path = tmp_path / name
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
        CLEAN.replace("\n", ",,,,,\n"),
        CLEAN.replace("\n", "\n\n,,,\n  \n"),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("3.5", '"3,5"').replace("-1.25", '"-1,25"'),
        CLEAN.replace("2024-01-05", "1/5/2024").replace("2024-02-13", "2/13/2024"),
        "\ufeff" + CLEAN,
        "Weather\n\n" + CLEAN,
        "Exported:,today\nBy:,me\n" + CLEAN,
        "# From the station, by hand, in May, twice\n" + CLEAN,
        "Weather,,,\nExported:,today,,\n,,,\n" + CLEAN,
        "# From the station, by hand\n" + CLEAN,
        "Wetter, 2024\n" + GERMAN,
        "sep=;\n" + GERMAN,
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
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
        ("v\n1,05\n2,25\n", [1.05, 2.25]),
        ("v;n\n1,5;1\n3;2\n", [1.5, 3]),
        ("v\tn\n1,5\t-0,5\n3\t2\n", [1.5, 3]),
        ("v;n\n1 200;0,5\n3;2\n", [1200, 3]),
        ("v;n\n1 200,5;1\n3;2\n", [1200.5, 3]),
        ("v;n\n1\u00a0200;1\n3;2\n", [1200, 3]),
        ("# Heat, in C\nv\n20.5\n21\n", [20.5, 21]),
        ('v,n\n"01,02",1\n03,2\n', ["01,02", "03"]),
        ("v,n\n101 202,1\n-1,2\n", ["101 202", "-1"]),
        ('n\tv\na\t"Steps:\n1.\tOpen ""it"""\nb\tok\n', ['Steps:\n1.\tOpen "it"', "ok"]),
        ('n\tv\na\t"two\nlines"\nb\t"a\ttab"\n', ["two\nlines", "a\ttab"]),
        ('v\tn\n"a\tb"\nc\td\n', ['"a', "c"]),
        ("v,score,\nAnn,,\nBob,absent,ill\nCy,x,\nDi,y,\n", ["Ann", "Bob", "Cy", "Di"]),
        ("v,b,,\nA,x,,\nB,y,Team,Place\nC,x,red,z\n", ["A", "B", "C"]),
        ("# Staff\nv\nAnn\nBob\n", ["Ann", "Bob"]),
        ("v,n\nS,a\nXL,b\n10,c\n12,d\nM,e\n", ["S", "XL", "10", "12", "M"]),
        ("v\n-inf\n1\n2\n", [-np.inf, 1, 2]),
        ("v\nhello, you\n\nbye\nso\nlong\n", ["hello, you", "bye", "so", "long"]),
        ("v\na\n\nb\n42\nc\nd\n", ["a", "b", "42", "c", "d"]),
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
        ("v\n1,5\n2,25\n", "one number or several", {"decimal": ","}, [1.5, 2.25]),
        ('v,n\n"1,5",1\n"2,25",2\n', 'decimal=","', {"decimal": ","}, [1.5, 2.25]),
        ("v\tn\n1,5\t1\n3\t2\n", "dtypes=", {"dtypes": {"v": str}}, ["1,5", "3"]),
        ('v,n\n"1,202,303",1\n7,2\n', r'decimal="\."', {"decimal": "."}, [1202303, 7]),
        ("Staff\nv,city\nAnn,Oslo\nBob,Rome\n", "skip_lines=1", {"skip_lines": 1}, ["Ann", "Bob"]),
        ("v\na;b\nc;d\n", "pass skip_lines=0", {"skip_lines": 0}, ["a;b", "c;d"]),
        ("Staff,,\nv,b,c\nAnn,x,y\n", "skip_lines=1", {"skip_lines": 1}, ["Ann"]),
        ("Run 7\n1,2,3\n4,5,6\n", "names=", {"skip_lines": 1, "names": [*"vbc"]}, [1, 4]),
        ("v,n\nkg,m\n1,2\n", "skip_lines=2 and", {"skip_lines": 2, "names": [*"vn"]}, [1]),
        ('n,v\n1,"a\n2,b "c" d\n', "line 2 .* quoted=False", {"quoted": False}, ['"a', 'b "c" d']),
        ('n|v\na|"use\nx | y"\n', "several lines.*quoted=True", {"quoted": True}, ["use\nx | y"]),
        (
            "Report\nMay\nBy Ann\nv,b\nAnn,x\nBob,y\n",
            "skip_lines=3",
            {"skip_lines": 3},
            ["Ann", "Bob"],
        ),
        ("Our staff\nv|b\nAnn|x\nBob|y\n", "skip_lines=1", {"skip_lines": 1}, ["Ann", "Bob"]),
        ("Staff, May\n\nv,b\nAnn,x\n", "skip_lines=2", {"skip_lines": 2}, ["Ann"]),
        ("# Staff, May\nv,b\nAnn,x\n", "skip_lines=1", {"skip_lines": 1}, ["Ann"]),
        ("a\nb\na\n", "seems to have no header", {"names": ["v"]}, ["a", "b", "a"]),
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
        ('n,text\n1,"open\n2,b\n3,c\n', "quote in line 2 .* is never closed"),
        ("name,n\na,1\nb,2\nTotal,3\n", "holds the totals"),
        ("day,n\n2024-01-01,1\n2024-01-02,1\nsoon,1\n", "holds dates, but 'soon' in row 2"),
        ("Title\na,b\n1,2,3\n4,5\n6,7\n8,9\n", "Line 3 of .* has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "Line 2 of .* has 3 cells"),
        ("name,size\nAnn,XL,\nBob,10,\nCy,12,\n", "Line 2 of .* has 3 cells"),
        ("name,city,\nAnn,Oslo,unknown\nBob,Rome,3\nCy,Bern,4\n", "line 2 has .* above numbers"),
        ('a\tb\tc\n"Hello\t1\tx\nfoo\t0\nbar"\t1\ty\n', "quotes enclose several lines"),
        ("Staff\nv,city\nAnn,Oslo\nBob,Rome\nEnd\n", "title or the header"),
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


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        (["01", "1"], ["01", "1"]),
        (["90210", " 00501"], ["90210", "00501"]),
        (["09", "10"], [9, 10]),
        (["-005", "010"], [-5, 10]),
        (["0", "100"], [0, 100]),
    ],
)
def test_leading_zeros_are_kept_in_codes(read, cells, expected):
    content = "v,n\n" + "".join(f"{cell},1\n" for cell in cells)
    assert read(content)["v"] == expected
    assert read(content, label="v")["label"] in ([0, 1], [1, 0])
    for options in {"dtypes": {"v": "int32"}}, {"missing": {"v": -1}}:
        assert read(content, **options)["v"] == [*map(int, cells)]


def test_codes_across_files(tmp_path):
    (train := tmp_path / "train.csv").write_text("id,x\n007,1\n12,2\n7,3\n")
    (test := tmp_path / "test.csv").write_text("id,x\n7,4\n12,5\n")
    both = jb.Table([train, test])
    assert both.read(range(5))["id"].tolist() == ["007", "12", "7", "7", "12"]
    groups = [held.read(range(len(held)))["x"].tolist() for _, held in jb.folds(both, 3, by="id")]
    assert sorted(groups) == [[1], [2, 5], [3, 4]]
    assert jb.Loader(jb.Windows([train, test], 2), 3)[0].keys() == {"x", "series", "start"}
    assert jb.Table(train, label="id").classes == (classes := ("007", "7", "12"))
    with pytest.raises(DataError, match=r"classes=\['007', '7', '12'\]"):
        jb.Table(test, label="id")
    assert jb.Table(test, label="id", classes=classes).read([0, 1])["label"].tolist() == [1, 2]
    assert jb.Table(train, label="id", classes=[12, 7]).read([0, 1])["label"].tolist() == [1, 0]


@pytest.mark.parametrize(
    "rows",
    [
        ["Ann,Oslo,31", "Bob,Rome,45", "Cy,Bern,NA"],
        ["Ann,Oslo,1990", "Bob,Rome,1985"],
        ["Ann,Oslo,2024-01-05", "Bob,Rome,2024-01-06"],
        ["Ann,Oslo,True", "Bob,Rome,False"],
        ["ham,see you,Ann", "spam,win now,Bob", "ham,ok,Cy"],
        ["a.jpg,cat,x", "b.png,dog,y"],
        ["S01,cat,x", "S02,dog,y"],
        ["Go.,Va !,x", "Run!,Cours !,y"],
    ],
)
def test_a_first_row_like_the_rest_is_no_header(read, rows):
    content = "\n".join(rows)
    with pytest.raises(DataError, match="seems to have no header"):
        read(content)
    firsts = [row.partition(",")[0] for row in rows]
    assert read(content, names=["v", "b", "c"], fields=["v"])["v"] == firsts
    assert read("v,b,c\n" + content, fields=["v"])["v"] == firsts


@pytest.mark.parametrize(
    "content",
    [
        "v,code,2020\na,NO,5.4\nb,IT,59\n",
        "v,text1,text2\na,room 1,It is.\nb,room 2,So it is.\n",
        "v,file,What do you see here?\na,1.jpg,A cat.\nb,2.jpg,A dog.\n",
        "v,type,n\na,type,1\nb,kind,2\n",
        "v,How old are you?,Why?\na,31,Who knows?\nb,45,No idea.\n",
        "v,b,c,d,0,1,2\na,x,x,x,5,6,7\nb,y,y,y,5,6,7\n",
    ],
)
def test_unusual_headers_are_headers(read, content):
    assert read(content)["v"] == ["a", "b"]


@pytest.mark.parametrize("cells", [[12, 7, 9], [1.5, 2.0, 0.25], EXPECTED["day"], ["a", "b", "c"]])
@pytest.mark.parametrize(
    ("above", "end"),
    [("", ",\n"), ("", ";;;\n"), ("", "\r\r\n"), ("Report\n\n", "\n"), ('Report\n""\n', "\n")],
)
def test_one_column_as_people_save_it(read, cells, above, end):
    content, options = above + "".join(f"{cell}{end}" for cell in ["v", *cells]), {}
    if above and isinstance(cells[0], str):
        with pytest.raises(DataError, match=r"title or the header.*'v' is, pass skip_lines=2"):
            read(content)
        options = {"skip_lines": 2}
    assert read(content, **options) == {"v": cells}


def written(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


@pytest.mark.parametrize("others", [[], ["n"]])
@pytest.mark.parametrize(
    "cells",
    [
        ["1,2", "3", "4,15"],
        ["1,2,7", "3", "4,15", "5", "6"],
        ["1, 2", "3", "4, 15"],
        ["101 202 303", "7 592"],
        ["101 2023 3", "7", "5", "8"],
    ],
)
def test_lists_of_whole_numbers_stay_text(read, cells, others):
    content = written([["v", *others], *([cell] + [0.5] * len(others) for cell in cells)])
    assert read(content)["v"] == cells


def test_what_would_be_a_list_is_a_number_if_dtypes_says_so(read):
    assert read("v\n101 202\n7\n", dtypes={"v": int})["v"] == [101202, 7]
    assert read('v\n"1,5"\n7\n', decimal=",")["v"] == [1.5, 7]


def test_a_file_whose_lists_all_have_one_number_joins_the_others(tmp_path):
    (tmp_path / "0.csv").write_text('v,n\n"1,2",1\n3,2\n')
    (tmp_path / "1.csv").write_text("v,n\n4,3\n")
    assert jb.Table(tmp_path).read([0, 1, 2])["v"].tolist() == ["1,2", "3", "4"]


@pytest.mark.parametrize("name", ["genres", "#tag"])
@pytest.mark.parametrize(
    "cells",
    [
        ["Comedy|Drama", "Action|War", "Crime|Noir"],
        ["Comedy|Drama", "Action", "Crime|Noir|War", "Drama|War"],
        ["a;b", "c", "d;e"],
        ["#jax", "#flax", "plain"],
        ["1|2", "3|4"],
    ],
)
def test_the_first_line_is_the_header_of_one_column(read, name, cells):
    assert read("\n".join([name, *cells])) == {name: cells}


def test_columns_without_a_name_are_kept_if_they_have_values(read):
    rows = [["ham", "hi", "", ""], ["spam", "win", "now", "or"], ["ham", "ok", "so", ""]]
    for some in rows, rows[1:], [["1", "2", "3", "4"], ["5", "6", "7", "8"]]:
        found = read(written([["a", "b", "", ""], *some]))
        assert [*found] == ["a", "b", "column 3", "column 4"]
        assert [[*map(str, row)] for row in zip(*found.values(), strict=True)] == some


@pytest.mark.parametrize("above", ["Staff\n\n", "Staff,\n,\n", "# Staff\n# of May\n"])
def test_a_title_that_is_set_off_from_a_table_of_text(read, above):
    assert read(above + "v,city\nAnn,Oslo\nBob,Rome\n")["v"] == ["Ann", "Bob"]


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("first", [True, False])
def test_quotes_that_span_whole_rows_are_plain_text(read, separator, first):
    texts = ["one", '"two begins', "three", 'four ends"', "five"]
    rows = [("v", "n"), *((text, str(n)) for n, text in enumerate(texts))]
    content = "".join(separator.join(row if first else row[::-1]) + "\n" for row in rows)
    assert read(content) == {"v": texts, "n": [0, 1, 2, 3, 4]}


def test_quotes_across_the_lines_of_a_tsv_of_one_column_are_ambiguous(read):
    content = 'v\n"a\nb"\nc\n'
    with pytest.raises(DataError, match=r"quoted=True.*quoted=False"):
        read(content, "a.tsv")
    assert read(content, "a.tsv", quoted=False)["v"] == ['"a', 'b"', "c"]
    assert read(content, "a.tsv", quoted=True)["v"] == read(content)["v"] == ["a\nb", "c"]


@pytest.mark.parametrize("index", [False, None, "day"])
def test_two_levels_of_column_names(read, index):
    pd = pytest.importorskip("pandas")
    columns = {"a/x": [1, 4, 7], "a/y": [2, 5, 8], "b/x": [3, 6, 9]}
    frame = pd.DataFrame({tuple(name.split("/")): values for name, values in columns.items()})
    frame.index.name = index or None
    expected = ({"day": [0, 1, 2]} if index else {}) | columns
    assert {n: a.tolist() for n, a in jb.Table(frame).read([0, 1, 2]).items()} == expected
    with pytest.raises(DataError, match="header has several lines") as caught:
        read(content := frame.to_csv(index=index is not False))
    skip, names = re.search(r"skip_lines=(\d) and names=(\[.*?\])", str(caught.value)).groups()
    assert read(content, skip_lines=int(skip), names=ast.literal_eval(names)) == expected


def test_a_header_that_numpy_wrote_as_a_comment(read, tmp_path):
    np.savetxt(tmp_path / "saved", np.eye(2), delimiter=",", header="A run\nx,y")
    assert read((tmp_path / "saved").read_bytes()) == {"# x": [1, 0], "y": [0, 1]}


def test_quotes_that_are_plain_text_do_not_hide_the_separator(read):
    found = read('"Hello, you\t1\nx\t2\n', names=["v", "n"], quoted=False)
    assert found == {"v": ['"Hello, you', "x"], "n": [1, 2]}


@pytest.mark.parametrize("separator", ",;\t")
def test_prose_keeps_its_spaces_and_names_and_classes_lose_them(read, separator):
    columns = {
        "code": ["    return x\n  y = 1\n", "  pass "],
        "completion": [" Paris", " Rome"],
        "city": ["Paris, TX ", "Paris, TX"],
        "genre": ["a\nb ", "a\nb"],
    }
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    expected = columns | {"city": ["Paris, TX"] * 2, "label": [0, 0]}
    del expected["genre"]
    assert read(text.getvalue(), label="genre", separator=separator) == expected


def test_a_lone_column_of_prose_and_other_text_that_is_asked_for_keep_their_spaces(read):
    assert read("text\n  a b \n  c d \n \n") == {"text": ["  a b ", "  c d "]}
    assert read("id,body\n1, a \n2,b\n", dtypes={"body": str})["body"] == [" a ", "b"]


def test_prose_is_trimmed_in_a_file_with_spaces_after_its_separators(read):
    expected = {"id": [1, 2], "text": ["good", "bad"]}
    assert read("id, text\n1, good\n2, bad\n") == expected
    assert read("1, good\n2, bad\n", names=["id", "text"]) == expected


def test_a_dict_is_not_taken_for_a_list_of_its_keys(read):
    for options in {"fields": {"town": "city"}}, {"classes": {"Zürich": 1, "Oslo": 0}}:
        with pytest.raises(TypeError, match="must be a list"):
            read(CLEAN, label="city", **options)


def test_plain_text_that_is_no_table_is_sent_to_files(read):
    with pytest.raises(DataError, match=r"jb.Files\(path, label=None\)"):
        read("a,b\n1,2\n3,4\nWell, yes, perhaps.\n", "a.txt")
