"""Tables are read rightly, or refused with the file, the row and the cause."""

import datetime
import json
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import openpyxl
import pytest

import dialogbench as db
from dialogbench.acts.data.schema import read_folder
from dialogbench.tables.values import magnitude

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PLAIN = 'name = "name"\nrequest = ["x"]\n'


def world(table, schema=PLAIN, file="t.csv"):
    if table is not None:
        Path(file).write_bytes(table if isinstance(table, bytes) else table.encode())
    Path("schema.toml").write_text(f'[domains.thing]\ntable = "{file}"\n{schema}', encoding="utf-8")
    return read_folder(Path("."))


def column(*arguments, **keywords):
    return world(*arguments, **keywords).domains[0].columns["x"]


def table_of(cells):
    return "name;x\n" + "".join(f"row {row};{cell}\n" for row, cell in enumerate(cells.split("|"), 2))


def compared(how="at most"):
    return f'{PLAIN}search = ["x"]\ncompare = {{ x = "{how}" }}\n'


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, schema=PLAIN):
    book.save("t.xlsx")
    return column(None, schema, "t.xlsx")


@pytest.mark.parametrize(
    ("cells", "key", "values"),
    [
        ("−5|(5)|5-|-£5|£3", "", [-5, -5, -5, -5, 3]),
        ("950|15k|1.2M|2 million", "", [950, 15_000, 1_200_000, 2_000_000]),
        ("£950k|£1.2m", "", [950_000, 1_200_000]),
        ("500 g|1.2 kg|2 kilos", "", [500, 1200, 2000]),
        ("90 min|1,5 h|2 hours", "", [90, 90, 120]),
        ("4,50 €|1.200 €|1.200,50 €|5,-", "", [4.5, 1200, 1200.5, 5]),
        ("$4.50|$1,200|1,200,000 USD", "", [4.5, 1200, 1_200_000]),
        ("1 200|1\u202f200,5|1'300|1,20,000", "", [1200, 1200.5, 1300, 120_000]),
        ("0.125|1.250|2", "", [0.125, 1.25, 2]),
        ("950|1.200", 'decimal = ","', [950, 1200]),
        ("950|1,200|1.200", 'decimal = "."', [950, 1200, 1.2]),
        ("1.125E+00|4.55e1|3", "", [1.125, 45.5, 3]),
        ("1 star|4 stars|0", "", [1, 4, 0]),
    ],
)
def test_numbers_are_read_in_the_light_of_their_column(cells, key, values):
    assert list(map(magnitude, column(table_of(cells), compared() + key))) == values


@pytest.mark.parametrize(
    ("cells", "how", "cause"),
    [
        ("950|1.200", "at most", "ambiguous"),
        ("4,50|1,200", "at most", "ambiguous"),
        ("£5|$7", "at most", "not in the same unit"),
        ("5 km|3 miles", "at most", "not in the same unit"),
        ("1.2m|950k", "at most", "not in the same unit"),
        ("1|1½", "at most", "cannot be compared"),
        ("1|5-10", "at most", "cannot be compared"),
        ("1|n/a", "at most", "under `missing`"),
        ("1|9:05", "at most", "cannot be compared"),
        ("2026-04-13|03/04/2026", "on or after", "ambiguous"),
        ("2026-04-13|31/04/2026", "on or after", "cannot be compared"),
        ("9:05|2026-04-13", "at or after", "cannot be compared"),
    ],
)
def test_a_cell_in_doubt_is_refused_by_row(cells, how, cause):
    with pytest.raises(db.DialogbenchError, match=rf"t\.csv, row 3, column 'x': .*{cause}"):
        world(table_of(cells), compared(how))


@pytest.mark.parametrize(("cells", "values"), [("4.5|1.125", [4.5, 1.125]), ("5 km|7", [5, 7])])
def test_a_likely_reading_is_taken_with_a_warning(cells, values):
    with pytest.warns(UserWarning, match="t.csv, row 3, column 'x'"):
        read = world(table_of(cells), compared())
    assert list(map(magnitude, read.domains[0].columns["x"])) == values and "row 3" in read.notes[0]


@pytest.mark.parametrize(
    ("cells", "key"),
    [
        ("03/04/2026|13/04/2026", ""),
        ("4/3/26|4/13/26", ""),
        ("03.04.2026|Mon, 13th April 2026", ""),
        ("Apr 3, 2026|2026-04-13T00:00:00", ""),
        ("03/04/2026|2026-04-13", 'dates = "day first"'),
    ],
)
def test_dates_in_their_usual_spellings(cells, key):
    assert column(table_of(cells), compared("on or before") + key) == ["2026-04-03", "2026-04-13"]


@pytest.mark.parametrize("cells", ["1,2|3,4|2", "38,40|42,44", "1:24|1:18", "16:10|4:3", "1.200|15k|007", "N|S|1"])
def test_text_that_is_not_compared_stays_as_typed(cells):
    assert column(table_of(cells)) == cells.split("|")


def unsolvable(table, schema, *values):
    world(table, schema)
    goals = [{"thing": {"info": {"x": value}, "reqt": ["x"]}} for value in values]
    Path("goals.test.jsonl").write_text("\n".join(map(json.dumps, goals)))
    return [why.rsplit(" = ", 1)[1] for why in db.check(".").unsolvable]


def test_goals_meet_cells_in_other_spellings():
    searched = PLAIN + 'search = ["x"]'
    assert unsolvable(table_of("Y|TRUE|1"), searched, "yes", True, "✓", "no", "1") == ["no", "1"]
    assert unsolvable(table_of("2,5|3"), searched, "2,5", 2.5, "25") == ["25"]
    assert unsolvable(table_of("13/04/2026"), compared("on or before"), "13 April 2026", "2026-04-12") == ["2026-04-12"]


def test_markers_and_rows_that_are_left_out():
    table = "name,x,status\na,5,open\nb,N/A,OPEN\nc,#REF!,new\nd,soon,closed\n"
    for where in ('["open", "new"]', '{ not = "closed" }'):
        assert column(table, compared() + f'missing = "n/a"\nwhere = {{ status = {where} }}') == ["5", "", ""]
    findings = db.check(".")
    assert findings.sources == {"thing": "t.csv, ascii, 1 rows left out"} and not findings.unused_columns
    assert "thing: x is unknown in 2 of 3 rows (1 'N/A', 1 '#REF!')" in findings.warnings
    with pytest.warns(UserWarning, match=r"row 3, column 'x': 'N/A' is taken for a real value"):
        world(table)
    with pytest.raises(db.DialogbenchError, match="Did you mean 'OPEN'"):
        world(table, PLAIN + 'where = { status = "opne" }')
    assert column("name,x,open\na,5,1\nb,6,0\n", PLAIN + "where = { open = true }") == ["5"]


def test_a_booking_that_must_be_confirmed():
    def rule_confirms(key):
        world(table_of("1|2"), PLAIN + f'book = {{ day = ["friday"] }}\n{key}')
        played = db.evaluate("rule", "custom", data=".", dialogues=20)
        assert played.summary["success"] == 1
        return any(act[0] == "Confirm" for d in played.dialogues for turn in d["turns"] for act in turn["sys"])

    assert rule_confirms("confirm = true") and not rule_confirms("")
    with pytest.raises(db.DialogbenchError, match="needs `book`"):
        world(None, PLAIN + "confirm = true")


@pytest.mark.parametrize(
    ("encoding", "cells"), [("cp1251", "Москва|Тверь"), ("gbk", "北京|上海"), ("cp1250", "Łódź|Gdańsk")]
)
def test_other_code_pages(encoding, cells):
    with pytest.warns(UserWarning, match="row 2, column 'x' reads .* on the guess"):
        assert column(table_of(cells).encode(encoding)) == cells.split("|")
    assert column(None, PLAIN + f'encoding = "{encoding}"') == cells.split("|")
    with pytest.raises(db.DialogbenchError, match=r"t\.csv, line 2 is not text in utf-8"):
        world(None, PLAIN + 'encoding = "utf-8"')


def test_an_accent_far_down_the_file_decides_the_encoding():
    assert column(table_of("|".join(["x" * 9000] * 30 + ["Zürich"])))[-1] == "Zürich"


@pytest.mark.parametrize("rows", ['b\t"\nc\t"\n', 'b\t"Big one\nc\t26"\n', '"\t"\n'])
def test_a_lone_quotation_mark_swallows_nothing(rows):
    with pytest.raises(db.DialogbenchError, match="row 3: a lone quotation mark"):
        world("name\tx\na\tSpokes\n" + rows + "d\tGears\n")


def test_cells_are_read_as_a_spreadsheet_shows_them():
    shown = {
        "15%": (0.15, "0%"),
        "01632 960001": (1632960001, "00000 000000"),
        "2.25": (2.25, "0.0#"),
        "$1,234.50": (1234.5, '"$"#,##0.00'),
        "447700900123": (447700900123, "General"),
        "Mar 2024": (datetime.datetime(2024, 3, 4), "mmm yyyy"),
        "2024-03-04": (datetime.datetime(2024, 3, 4), "m/d/yy"),
        "03:45": (datetime.timedelta(seconds=225), "[mm]:ss"),
    }
    book = workbook(data=[["name", "x"], *(["a", value] for value, _ in shown.values())])
    for cell, (_, pattern) in zip(book["data"]["B"][1:], shown.values(), strict=True):
        cell.number_format = pattern
    assert saved(book) == list(shown)

    book = workbook(data=[["name", "x"], ["a", 1200], ["b", 1.125], ["c", 1.5], ["d", -5], ["e", 0]])
    for cell, pattern in zip(book["data"]["B"][1:], ["#,##0", "General", "# ?/?", "0;(0)", '0;0;"-"'], strict=True):
        cell.number_format = pattern
    assert list(map(magnitude, saved(book, compared()))) == [1200, 1.125, 1.5, -5, 0]


def test_merged_cells_and_formulas():
    book = workbook(data=[["Our things"], ["name", "y", "x", "sum"], ["a", 1, "city", "=1+2"], ["b", 2], ["c", "both"]])
    for merged in ("A1:D1", "C3:C4", "B5:C5"):
        book["data"].merge_cells(merged)
    assert saved(book) == ["city", "city", "both"]
    with pytest.raises(db.DialogbenchError, match="sheet 'data', row 3, column 'sum': it is a formula with no saved"):
        saved(book, 'request = ["sum"]')


def test_which_sheet_is_read():
    book = workbook(**{name: [["name", "x"], ["a", name]] for name in ("old", "north", "south")})
    with pytest.raises(db.DialogbenchError, match="'old', 'north', 'south' fit equally"):
        saved(book)
    assert saved(book, PLAIN + 'sheet = "South"') == ["south"]
    book["old"].sheet_state = book["south"].sheet_state = "hidden"
    book.active = 1
    assert saved(book) == ["north"] and saved(book, PLAIN + 'sheet = "old"') == ["old"]
    with pytest.raises(db.DialogbenchError, match="Did you mean 'north'"):
        saved(book, PLAIN + 'sheet = "nort"')


def test_sqlite_and_json_with_several_tables():
    with closing(sqlite3.connect("a b?.db")) as database:
        database.executescript(
            """CREATE TABLE "odd ""name" (name, x, photo);
            INSERT INTO "odd ""name" VALUES ('a', 1.125, x'00'), ('b', 2, 0);
            CREATE TABLE inns (name, stars); INSERT INTO inns VALUES ('Otter', NULL);"""
        )
    assert column(None, compared(), "a b?.db") == ["1.125", "2"]
    with pytest.raises(db.DialogbenchError, match="row 1, column 'photo': it holds binary data"):
        world(None, 'request = ["photo"]', "a b?.db")
    with pytest.raises(db.DialogbenchError, match=r"t\.db cannot be read as an SQLite database"):
        world("name,x\n" * 100, file="t.db")

    tables = {"inns": [{"name": "Otter"}], "all": [{"name": "a\ud83d", "x": ["soup", "pie"], "at": {"town": "Ely"}}]}
    read = world(json.dumps(tables), 'name = "name"\nrequest = ["x", "at.town"]', "t.json").domains[0]
    assert read.columns == {"name": ["a?"], "x": ["soup, pie"], "at.town": ["Ely"]}
    with pytest.raises(db.DialogbenchError, match="row 1, column 'at': it holds an object.*'at.town'"):
        world(None, 'request = ["at"]', "t.json")


def test_the_draft_takes_every_sheet_that_is_data():
    cafes = [["address", "cafe name"], *([f"{n} Mill Lane", name] for n, name in enumerate(["Wren", "Wren", "Lark"]))]
    pivot = [["Row Labels", "Count"], ["Wren", 2], ["Grand Total", 3]]
    inns = [["inn", "price"], ["Otter", "950"], ["Heron", "1.200"], ["Swan", "not available"]]
    book = workbook(Pivot=pivot, Cafes=cafes, Inns=inns, Old=cafes, Empty=[])
    book["Old"].sheet_state = "hidden"
    book.save("town.xlsx")
    Path("rules.json").write_text('{"requestable": ["phone"]}')
    Path("boats.csv").write_text(",name,kind\n0,Tern,sail\n1,Gull,sail\n")
    draft = db.draft_schema(".")
    assert all(f"Passed over: {what}" in draft for what in ("rules.json", "town.xlsx, sheet 'Pivot'"))
    assert "Not compared: town.xlsx, sheet 'Inns', row 3, column 'price': '1.200' is ambiguous" in draft
    with warnings.catch_warnings(action="ignore"):
        drafted = read_folder(Path("."))
    assert {d.name: d.entity for d in drafted.domains} == {"boat": "name", "cafe": "cafe name", "inn": "inn"}
    assert drafted.by_name["inn"].columns["price"] == ["950", "1.200", ""]
