"""A user's own tables, as people really save them."""

import csv
import datetime
import gzip
import io
import json
import unicodedata
import zipfile
from pathlib import Path

import openpyxl
import pytest
from conftest import BIKE_SCHEMA, BIKES, shared
from hypothesis import given, settings
from hypothesis import strategies as st

import dialogbench as db
from dialogbench.acts.data.schema import read_folder
from dialogbench.tables.reading import read_table
from dialogbench.tables.values import fold


def as_csv(rows, delimiter=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(rows)
    return text.getvalue()


def as_xlsx(rows, formats=()):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes: prices are per hour"])
    sheet = book.create_sheet("Stock")
    for row in rows:
        sheet.append(row)
    for column, pattern in formats:
        for cell in sheet[column][1:]:
            cell.number_format = pattern
    book.save(content)
    return content.getvalue()


HEADER, ROWS = BIKES[0], BIKES[1:]
SAVED = {
    "bom.csv": as_csv(BIKES).encode("utf-8-sig"),
    "windows.csv": as_csv(BIKES, end="\r\n").encode("cp1252"),
    "unicode.txt": as_csv(BIKES, "\t", "\r\n").encode("utf-16"),
    "old mac.csv": as_csv(BIKES, end="\r").encode(),
    "german.csv": as_csv([[cell.replace(".", ",") for cell in row] for row in BIKES], ";").encode(),
    "hinted.csv": ("sep=;\n" + as_csv(BIKES, ";")).encode(),
    "titled.csv": as_csv([["Our bikes, summer"], [], HEADER, [""] * 7, *ROWS, [], [""] * 7]).encode(),
    "spaced.tsv": as_csv([[f" {cell}\u00a0 " for cell in row] for row in BIKES], "\t").encode(),
    "shouting.csv": as_csv([[cell.upper() for cell in row] for row in BIKES]).encode(),
    "decomposed.csv": as_csv(BIKES).replace("ö", "o\u0308").encode(),
    "shuffled.csv": as_csv(
        [["", *row[::-1], "notes"] for row in BIKES[:1]] + [["", *row[::-1]] for row in ROWS]
    ).encode(),
    "text.xlsx": as_xlsx([["Our bikes"], [], *BIKES]),
    "numbers.xlsx": as_xlsx(
        [HEADER] + [[*r[:2], int(r[2]), r[3], float(r[4]), r[5], int(r[6])] for r in ROWS],
        [("E", "0.00"), ("G", "0000000")],
    ),
    "records.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS]).encode(),
}


def folded(world):
    return {slot: [fold(cell) for cell in cells] for slot, cells in world.domains[0].columns.items()}


@pytest.mark.filterwarnings("ignore:windows.csv.*on the guess")
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_world(bike_shop, name):
    clean = read_folder(bike_shop)
    (bike_shop / name).write_bytes(SAVED[name])
    (bike_shop / "schema.toml").write_text(BIKE_SCHEMA.replace("bikes.csv", name), encoding="utf-8-sig")
    assert folded(read_folder(bike_shop)) == folded(clean) and clean.domains[0].columns["phone"][0] == "0171000"


def test_times_in_any_spelling():
    Path("t.xlsx").write_bytes(
        as_xlsx([["at"], [datetime.time(9, 5)], ["9:05"], ["9:05 am"], ["09:05:00"], ["9:05PM"]])
    )
    assert read_table(Path("t.xlsx"), ["at"]).columns["at"] == ["09:05"] * 4 + ["21:05"]


def world_of(table, schema):
    Path("t.csv").write_text(table, encoding="utf-8")
    Path("schema.toml").write_text(f'[domains.x]\ntable = "t.csv"\n{schema}', encoding="utf-8")
    return {"task": "custom", "data": "."}


PRICED = 'search = ["price"]\nrequest = ["a"]\ncompare = { price = "at most" }'


@pytest.mark.parametrize(
    ("table", "schema", "message"),
    [
        ("a,b\n1,2\n", 'request = ["c"]', r"t\.csv: Unknown column 'c'"),
        ("a,A\n1,2\n", 'request = ["a"]', r"t\.csv, row 1: 2 columns are called 'a'"),
        ("a,b\n", 'request = ["a"]', r"t\.csv has no rows"),
        ('a,b\n1,"2\n3,4\n', 'request = ["a"]', r"t\.csv, row 2: .*quotation marks"),
        ('a,price\nx,5\ny,"1,200"\n', PRICED, r"t\.csv, row 3, column 'price': '1,200' is ambiguous"),
        ("a,price\nx,5\n\ny,cheap\n", PRICED, r"t\.csv, row 4, column 'price': 'cheap' cannot be compared"),
        ("a\n" + "x" * 20_000, 'request = ["a"]', r"t\.csv, row 2, column 1: a cell may hold"),
        ("a\n1\n", 'requests = ["a"]', "Did you mean 'request'"),
        ("a\n1\n", 'search = ["a"]', "needs `request` or `book`"),
        ("a\n1\n", 'request = ["a"]\nbook = { day = [] }', "must list its possible values"),
        ("a\n1\n", 'request = ["a"', "not valid TOML"),
        ("a\n1\n", "request = " + "[" * 5000, "not valid TOML"),
        ("a\n1\n", f"request = {[f's{i}' for i in range(61)]}", "at most 60 slots"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_located(table, schema, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.make(**world_of(table, schema))


def test_size_and_nesting_limits(monkeypatch):
    monkeypatch.setattr("dialogbench.core.files.MAX_BYTES", 1 << 20)
    Path("bomb.jsonl.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/sharedStrings.xml", bytes(2 << 20))
    Path("deep.jsonl").write_text('{"a":' * 100_000)
    for read in (lambda: db.score("bomb.jsonl.gz"), lambda: read_table(Path("bomb.xlsx"))):
        with pytest.raises(db.DialogbenchError, match="more than the limit of 1 MiB"):
            read()
    with pytest.raises(db.DialogbenchError, match="line 1 is nested too deeply"):
        db.score("deep.jsonl")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.binary(max_size=60) | st.text('ab1,;"\n\r\t .:', max_size=60).map(str.encode),
    st.sampled_from(["csv", "json", "xlsx"]),
)
def test_any_bytes_give_a_table_or_a_clear_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    path.write_bytes(content)
    try:
        sheet = read_table(path)
    except db.DialogbenchError as error:
        assert path.name in str(error)
    else:
        assert all(len(cells) == len(sheet.rows) for cells in sheet.columns.values())


def test_awkward_values_can_still_be_served():
    """Other scripts, gaps, numeric bounds, and cells that read like the engine's own words."""
    rows = ["名前,area,price,parking", "桜,北,1200,none", "Ёлка,юг,80.5,", "a-b,北,,dontcare", "<b>x</b>,?,7,no"]
    schema = (
        'name = "名前"\nsearch = ["area", "price"]\nrequest = ["parking", "price"]\ncompare = { price = "at most" }'
    )
    assert db.evaluate("rule", dialogues=300, **world_of("\n".join(rows), schema)).summary["success"] == 1


def test_dqn_learns_the_example_schema(bike_shop):
    run = db.train("dqn", "custom", data=bike_shop, user="standard", steps=90_000, progress=False)
    assert run.result["success"] >= 0.95


def test_a_drafted_schema_works_and_overwrites_nothing(bike_shop):
    draft = db.draft_schema(bike_shop)
    assert (bike_shop / "schema.toml").read_text() == BIKE_SCHEMA and 'name = "model"' in draft
    (bike_shop / "schema.toml").unlink()
    db.draft_schema(bike_shop)
    assert db.check(bike_shop).unused_columns == {}
    assert db.evaluate("rule", "custom", data=bike_shop, dialogues=100).summary["success"] == 1


def test_own_goals_and_logs(bike_shop):
    logs = db.evaluate("rule", "custom", data=bike_shop, split="train", dialogues=300).dialogues
    (bike_shop / "dialogues.jsonl").write_text("\n".join(json.dumps({"turns": log["turns"]}) for log in logs))
    goals = [{"bike": {"info": {"kind": kind, "size": 26}, "reqt": ["price"]}} for kind in ("CITY", "tandem", "cargo")]
    (bike_shop / "goals.test.jsonl").write_text("\n".join(map(json.dumps, goals)))
    assert db.check(bike_shop).unsolvable == ["test goal 2, bike: no row meets kind = tandem, size = 26"]
    result = db.train("mle", "custom", data=bike_shop, demonstrations="corpus", steps=20_000, progress=False).result
    assert (result["dialogues"], result["goals_set_aside"], result["success"]) == (2, 1, 1)


def test_camrest_in_the_unified_format():
    folder = shared("data/unified/camrest")
    run = db.train("mle", "custom", data=folder, steps=20_000, progress=False)
    assert "90 of the 135 test goals also occur in train." in run.result["notes"] and run.result["success"] > 0.3
    rule = db.evaluate("rule", "custom", data=folder / "data.zip").summary
    assert (rule["success"], rule["dialogues"] + rule["goals_set_aside"]) == (1, 135)
    assert "restaurant-Inform-price range-1" in run.spec.action_names


def test_a_unified_slot_without_a_column_is_an_error():
    with zipfile.ZipFile(shared("data/unified/camrest/data.zip")) as source, zipfile.ZipFile("data.zip", "w") as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name).replace(b'"pricerange"', b'"cost"'))
    with pytest.raises(db.DialogbenchError, match="Unknown column 'price range'"):
        db.check(".")
    with pytest.raises(db.DialogbenchError, match="no table for restaurant"):
        db.check(shared("data/unified/woz"))


def test_tables_of_one_name_have_a_hash_each(bike_shop):
    (bike_shop / "old").mkdir()
    (bike_shop / "old/bikes.csv").write_text(as_csv(BIKES[:5]), encoding="utf-8")
    second = BIKE_SCHEMA.replace("domains.bike", "domains.old").replace("bikes.csv", "old/bikes.csv")
    (bike_shop / "schema.toml").write_text(BIKE_SCHEMA + second)
    assert len(set(read_folder(bike_shop).hashes.values())) == 3


@pytest.mark.parametrize(("sizes", "doubt"), [("", "has nothing to search by"), ("540", "sums the rows above")])
def test_a_line_of_totals_is_pointed_out(bike_shop, sizes, doubt):
    with (bike_shop / "bikes.csv").open("a") as file:
        file.write(f"Total,,{sizes},,380,,\n")
    with pytest.warns(UserWarning, match=f"bikes.csv, row 22 {doubt}"):
        db.make("custom", data=bike_shop)


@pytest.mark.filterwarnings("error")
def test_a_last_row_with_gaps_is_no_total(bike_shop):
    with (bike_shop / "bikes.csv").open("a") as file:
        file.write("Wren,,28,,380,,\n")
    assert read_folder(bike_shop).domains[0].size == 21


def test_transcripts_with_decomposed_accents_keep_their_fingerprint(bike_shop):
    played = db.evaluate("rule", "custom", data=bike_shop, dialogues=10)
    assert any(d["goal"]["bike"]["info"].get("colour") == "grün" for d in played.dialogues)
    text = "\n".join(json.dumps(dialogue, ensure_ascii=False) for dialogue in played.dialogues)
    Path("saved.jsonl").write_text(unicodedata.normalize("NFD", text), encoding="utf-8")
    scored = db.score("saved.jsonl", "custom", data=bike_shop).summary
    assert (scored["success"], scored["fingerprint"]) == (1, played.summary["fingerprint"])
