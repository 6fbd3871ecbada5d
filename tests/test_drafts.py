"""A drafted schema is one that the table's owner would keep."""

import datetime
import json
import tomllib
from pathlib import Path

import odfdo
import pyarrow.parquet
import pytest
import xlwt

import dialogbench as db
from dialogbench.acts.data.schema import read_folder
from dialogbench.acts.data.words import slot_word

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHOP = """\
Handle,Title,Vendor,Type,Published,Option1 Name,Option1 Value,Variant SKU,Variant Price,Variant Compare At Price,\
Image Src,Cost per item,Status
lamp,Desk Lamp,Glim,Lighting,true,Colour,Black,L1,30.00,35.00,https://shop.example/1.jpg,11,active
lamp,,,,,,Brass,L2,42.00,,https://shop.example/2.jpg,15,
lamp,,,,,,,,,,https://shop.example/3.jpg,,
mat,Door Mat,Glim,Floor,true,Title,Default Title,M1,12.00,,https://shop.example/4.jpg,4,active
rug,Hall Rug,Glim,Floor,true,Colour,Red,R1,80.00,,https://shop.example/5.jpg,30,draft
rug,,,,,,Teal,R2,85.00,,,31,
"""


def drafted(files):
    """The sections of the draft, and the domains that are read with it."""
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    return tomllib.loads(db.draft_schema("."))["domains"], read_folder(Path(".")).by_name


def test_a_shops_export_is_searched_by_what_customers_choose_by():
    sections, domains = drafted({"products_export_1.csv": SHOP})
    product = domains["product"]
    assert sections["product"]["search"] == ["type", "option1 value", "variant price"]
    assert sections["product"]["request"] == ["vendor", "variant price", "variant compare at price"]
    assert product.columns["title"] == ["Desk Lamp", "Desk Lamp", "Door Mat"]
    assert product.columns["type"] == ["Lighting", "Lighting", "Floor"]
    assert product.columns["option1 value"] == ["Black", "Brass", ""]
    assert product.columns["variant compare at price"] == ["35.00", "", ""]
    assert [slot_word(product, name) for name in ("option1 value", "variant price")] == ["colour", "price"]


def test_a_row_without_a_name_is_never_offered():
    Path("vans.csv").write_text("name,kind,price\nMule,small,40\n,small,45\n#N/A,large,60\nOx,large,70\n")
    db.draft_schema(".")
    with pytest.warns(UserWarning, match="vans.csv, row 3, 4: with no name"):
        assert read_folder(Path(".")).by_name["van"].columns["name"] == ["Mule", "Ox"]


def test_the_name_is_found_where_it_repeats():
    rows = [f"Dealer {n},Make {n % 2},Van {n % 3},{2015 + n % 4}" for n in range(12)]
    sections, _ = drafted({"yard stock.csv": "\n".join(["seller_name,brand_name,van_name,year", *rows])})
    assert sections["van"]["name"] == "van_name" and sections["van"]["compare"] == {"year": "at least"}


def test_headers_with_humps_are_words_and_their_digits_are_answers():
    table = "flatName,HasSeaView,Bedrooms,addr\nTern,1,0,1 Quay\nGull,0,1,2 Quay\n"
    _, domains = drafted({"Flats - Sheet1.csv": table})
    flat = domains["flat"]
    assert flat.columns["has sea view"] == ["yes", "no"] and flat.columns["bedrooms"] == ["0", "1"]
    assert [slot_word(flat, name) for name in ("has sea view", "addr")] == ["sea view", "address"]
    Path("schema.toml").write_text('[domains.flat]\ntable = "Flats - Sheet1.csv"\nrequest = ["HasSeaView"]')
    assert slot_word(read_folder(Path(".")).by_name["flat"], "hasseaview") == "sea view"


def test_a_sale_price_and_allergens_are_told_but_not_wished_for():
    table = 'Dish,Sale price,Regular price,Allergens\nSoup,,5,celery\nPie,7,9,"egg, milk"\nTart,,6,"egg, milk"\n'
    dish = drafted({"menu.csv": table})[0]["dish"]
    assert dish["search"] == ["regular price"] and dish["request"] == ["regular price", "allergens", "sale price"]
    assert dish["several"] == {"allergens": ","}


def test_every_file_is_used_or_named():
    feed = {
        "stops.txt": "stop_id,stop_name,stop_lat,wheelchair_boarding\n1,Quay,51.1,1\n2,Cross,51.2,0\n",
        "routes.txt": "route_id,route_short_name,route_long_name\n1,X1,Quay - Cross\n2,X2,Cross - Mill\n",
        "trips.txt": "route_id,trip_id\n1,7\n",
    }
    others = {"menu.pdf": "", "log.jsonl": "[1]\n", "old.xls": "<html>", "links.csv": "stop_id,route_id\n1,1\n"}
    sections, domains = drafted(feed | others)
    assert {name: section["name"] for name, section in sections.items()} == {
        "route": "route_long_name",
        "stop": "stop_name",
    }
    assert domains["stop"].columns["wheelchair_boarding"] == ["yes", "no"]
    assert all(f"Passed over: {name}" in db.draft_schema(".") for name in ("trips.txt", *others))


def test_a_text_file_is_no_table():
    files = {"README.txt": "These are our vans, as they stood in May.\nAsk at the yard, or call.\n"}
    sections, _ = drafted(files | {"vans.txt": "name\tprice\nMule\t40\nOx\t70\n"})
    assert list(sections) == ["van"] and "Passed over: README.txt" in db.draft_schema(".")


HEADER = ["name", "price", "dogs", "free", "phone"]
INNS = [
    ["Otter", 45.5, True, datetime.date(2026, 4, 3), "0171"],
    ["Héron", 60, False, datetime.date(2026, 5, 1), "0172"],
]


def save_xls(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Inns")
    for row, cells in enumerate([HEADER, *INNS]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, xlwt.easyxf(num_format_str="dd/mm/yy" if column == 3 else "General"))
    book.save(path)


def save_ods(path):
    book, table = odfdo.Document("spreadsheet"), odfdo.Table("Inns")
    table.set_values([HEADER, *INNS])
    table.append_row(odfdo.Row(repeated=1_000_000))
    book.body.clear()
    book.body.append(table)
    book.save(path)


def save_jsonl(path):
    Path(path).write_text("\n".join(json.dumps(dict(zip(HEADER, inn, strict=True)), default=str) for inn in INNS))


def save_parquet(path):
    pyarrow.parquet.write_table(pyarrow.table(list(zip(*INNS, strict=True)), names=HEADER), path)


@pytest.mark.parametrize("save", [save_xls, save_ods, save_jsonl, save_parquet])
def test_each_format_gives_the_same_cells_and_is_named_when_cut(save):
    save(name := f"inns.{save.__name__.removeprefix('save_')}")
    assert drafted({})[1]["inn"].columns == {
        "name": ["Otter", "Héron"],
        "price": ["45.5", "60"],
        "dogs": ["true", "false"],
        "free": ["2026-04-03", "2026-05-01"],
        "phone": ["0171", "0172"],
    }
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 3])
    with pytest.raises(db.DialogbenchError, match=name):
        read_folder(Path("."))
