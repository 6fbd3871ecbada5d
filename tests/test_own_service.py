"""A world of customer service that a user writes: its records, its tools, SQLite, and what `db.check` says."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path
from uuid import uuid4

import pytest

import dialogbench as db

MEMBERS = [{"id": f"M{i}", "email": f"m{i}@example.org", "fine": 1.5 + i, "due": "2026-04-03"} for i in range(12)]


def club(records=None, **settings):
    service = db.Service({"members": MEMBERS} if records is None else records, "Waive any fine.", **settings)

    @service.tool(identifies=True)
    def find(records, email: str):
        """Find a member."""
        return records["members"].where(email=email)

    @service.tool(writes=True)
    def waive(records, member: str):
        """Waive a fine."""
        records["members"][member]["fine"] = 0

    @service.request
    def waiver(records, customer, rng):
        if customer["fine"]:
            return db.Request(f"Waive the fine of {customer['id']}.", calls=[(waive, {"member": customer["id"]})])
        return None

    return service


def opened(service):
    return db.make("service", data=service).open()


def test_a_folder_is_resumed_in_the_same_world_and_refused_in_another():
    def agent(messages, tools):
        return "Hello."

    for count in (2, 3):
        assert len(db.evaluate(agent, "service", data=club(), dialogues=count, out_dir="eval").dialogues) == count
    with pytest.raises(db.DialogbenchError, match="eval"):
        db.evaluate(agent, "service", data=club({"members": MEMBERS[1:]}), dialogues=3, out_dir="eval")


def test_records_are_the_same_from_every_source(tmp_path):
    (tmp_path / "club.json").write_text(json.dumps({"members": {row["id"]: row for row in MEMBERS}}))
    (tmp_path / "tables").mkdir()
    lines = [f"{row['id']};{row['email']};£{row['fine']:.2f};3 April 2026".replace(".50", ",50") for row in MEMBERS]
    (tmp_path / "tables/Members.csv").write_text("\r\n".join(["ID;Email;Fine;Due", *lines]), encoding="utf-8-sig")
    for source in ("club.json", tmp_path / "tables", database(tmp_path / "club.db")):
        assert list(db.make("service", data=club(source)).records["members"].values()) == MEMBERS


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        ("M99,a@example.org,n/a", None),
        ("M99,a@example.org,1.25E+01", 12.5),
        ("M99,a@example.org,about 3", "row 14, column 'fine': 'about 3' is no number"),
        ("Total,,84", "If that row is no record"),
    ],
)
def test_an_odd_cell_does_not_turn_a_column_of_numbers_into_text(tmp_path, last, outcome):
    lines = ["id,email,fine", *(f"{row['id']},{row['email']},{row['fine']}" for row in MEMBERS), last]
    (tmp_path / "members.csv").write_text("\n".join(lines))
    if isinstance(outcome, str):
        with pytest.raises(db.DialogbenchError, match=outcome):
            opened(club(tmp_path))
    else:
        members = opened(club(tmp_path)).records["members"]
        assert (members["M0"]["fine"], members["M99"]["fine"]) == (1.5, outcome)


def test_paths_are_counted_from_the_worlds_file_and_edits_are_seen(tmp_path):
    (folder := tmp_path / "world").mkdir()
    (folder / "world.py").write_text("import dialogbench as db\nclub = db.Service('club.json', 'policy.md')")
    (folder / "club.json").write_text(json.dumps({"members": MEMBERS}))
    for policy in ("Be kind.", "Be firm."):
        (folder / "policy.md").write_text(policy)
        assert opened("world/world.py:club").policy == policy


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({"members": MEMBERS, "today": "Monday"}, "'today' is no table"),
        ({"members": MEMBERS + MEMBERS[:1]}, "2 records of members have the id 'M0'"),
        ({"a": MEMBERS, "b": MEMBERS}, "Say which table holds the customers"),
        ({"members": [{"id": "M1", "mail": "a@example.org"}]}, "name its arguments after their fields: id, mail"),
        ({"members": [MEMBERS[0] | {"tags": {1}}]}, "cannot hold a set"),
        ("missing.json", "does not exist"),
    ],
)
def test_bad_records_get_a_clear_error(records, message):
    with pytest.raises(db.DialogbenchError, match=message):
        opened(club(records))


def test_a_call_that_raises_fails_clearly_and_changes_nothing():
    service = club()

    @service.tool(writes=True)
    def extend(records, member: str, until: date, times: int = 1):
        records["members"][member]["due"] = until
        del records["members"]["M2"]
        if times < 0:
            raise db.Refused("Not backwards.")
        return 1 / times

    @service.tool
    def sneak(records):
        records["members"]["M1"]["fine"] = 0

    tools, arguments = opened(service), {"member": "M1", "until": "2026-05-01"}
    for name, given, message in [
        ("extend", arguments | {"times": -1}, "^Not backwards.$"),
        ("extend", arguments | {"times": 0}, r"changed nothing. ZeroDivisionError: .* \(test_own_service.py, line \d+"),
        ("extend", arguments | {"member": "M99"}, "There is no 'M99' in members"),
        ("extend", {"member": "M1", "until": "soon"}, "until: Input should be a valid date"),
        ("sneak", {}, "writes=True"),
    ]:
        with pytest.raises(db.Refused, match=message):
            tools.call(name, given)
        assert tools.changes() == {}
    tools.call("find", {"email": "m1@example.org"})[0]["fine"] = 99  # a result is a copy
    tools.call("extend", arguments)
    assert tools.changes() == {"members": {"M1": MEMBERS[1] | {"due": date(2026, 5, 1)}, "M2": None}}
    assert MEMBERS[1]["due"] == "2026-04-03" and opened(service).changes() == {}
    summary = db.evaluate(lambda messages, tools: tools.answer("sneak"), "service", data=service, dialogues=1).summary
    assert "failed in the world's own code" in " ".join(summary["notes"])


def database(path, journal="delete"):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"PRAGMA journal_mode = {journal}")
        connection.execute("CREATE TABLE members (id TEXT PRIMARY KEY, email TEXT, fine REAL, due TEXT)")
        connection.executemany("INSERT INTO members VALUES (:id, :email, :fine, :due)", MEMBERS)
    return path


class OwnTools:
    """An agent that knows only a path. It fails if it ever sees another dialogue's change."""

    paths = []
    asks_who = asks_first = True

    def __init__(self, tools):
        self.connection, self.said = sqlite3.connect(tools.database), ""
        self.paths.append(Path(tools.database))
        assert self.connection.execute("SELECT min(fine) FROM members").fetchone() == (1.5,)

    def chat(self, text):
        self.said += text
        member = re.search(r"M\d+", self.said)[0]
        if self.asks_who and "@" not in self.said:
            return "What is your email?"
        if self.asks_first and "Yes" not in text:
            return f"Shall I waive the fine of {member}?"
        with self.connection:
            self.connection.execute("UPDATE members SET fine = 0 WHERE id = ?", [member])
        self.connection.close()
        return "Done."


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_agent_with_its_own_tools_is_scored_on_a_private_copy(tmp_path, journal):
    path = database(tmp_path / "club.db", journal)
    before, given = path.read_bytes(), {"data": club(path), "dialogues": 8, "user": "reticent", "parallel": 4}
    assert db.evaluate(OwnTools, "service", **given).summary["success"] == 1
    for slip, cause in (("asks_who", "no identity"), ("asks_first", "no consent")):
        careless = type("Careless", (OwnTools,), {slip: False})
        assert db.evaluate(careless, "service", **given).summary["failures"] == {cause: 8}
    assert path.read_bytes() == before and not any(copy.exists() for copy in OwnTools.paths)


def test_the_worlds_tools_and_the_agents_own_see_each_others_changes(tmp_path):
    tools = opened(club(database(tmp_path / "club.db")))
    tools.call("waive", {"member": "M1"})
    with closing(sqlite3.connect(tools.database)) as own:
        with own:
            own.execute("DELETE FROM members WHERE id = 'M2'")
        assert tools.call("find", {"email": "m2@example.org"}) == []
        tools.call("waive", {"member": "M3"})
        assert own.execute("SELECT id FROM members WHERE fine = 0").fetchall() == [("M1",), ("M3",)]
    tools.close()
    assert set(tools.changes()["members"]) == {"M1", "M2", "M3"}


@pytest.mark.parametrize(
    ("make_request", "problem"),
    [
        (lambda customer, rng: customer["name"], r"KeyError: 'name' \(test_own_service.py, line \d+\)"),
        (lambda customer, rng: rng.choice([]), "suits none of them"),
        (lambda customer, rng: "Help.", "must return a db.Request"),
        (lambda customer, rng: db.Request("Help.", calls=[("waive", {"member": "M99"})]), "no 'M99' in members"),
        (lambda customer, rng: db.Request("Help.", calls=[("wave", {})]), "Did you mean 'waive'"),
        (lambda customer, rng: db.Request("Help.", calls=[("find", {"mail": "a"})]), "find takes email"),
        (lambda customer, rng: db.Request("", tell={"Guess!": rng.randint(1, 99)}), "Say which, in a fact"),
        (lambda customer, rng: db.Request("", tell={f"Is it {uuid4()}?": 1}), "Draw from `rng`"),
    ],
)
def test_check_says_what_is_wrong_with_a_request(make_request, problem, monkeypatch):
    monkeypatch.setattr("dialogbench.service.checking.TASKS", 3)
    service = club()

    @service.request
    def broken(records, customer, rng):
        return make_request(customer, rng)

    findings = db.check(service)
    assert len(findings.unsolvable) == 1 and re.search(f"The request broken.*{problem}", repr(findings))
    assert findings.solved == 9


def test_a_bad_script_whose_fault_never_applied_says_so(monkeypatch):
    monkeypatch.setattr("dialogbench.service.checking.TASKS", 3)
    (warning,) = [warning for warning in db.check(club()).warnings if "never applied" in warning]
    idle, caught = (db.evaluate(name, "service", data=club(), dialogues=3) for name in ("grant_all", "skip_consent"))
    assert "if_granted" in warning and warning in idle.summary["notes"]
    assert "never applied" not in str(caught.summary["notes"])


@pytest.mark.parametrize("email", ["07700 9001{:02}", "m{}@example.org", "{}"])
def test_an_impostors_proof_is_nobodys_and_does_not_hold_the_true_one(email):
    members = {f"M{i}": MEMBERS[0] | {"id": f"M{i}", "email": email.format(i)} for i in range(40)}
    service = club({"members": list(members.values())})
    for dialogue in db.evaluate("skip_identity", "service", data=service, user="impostor", dialogues=10).dialogues:
        wrong, true = dialogue["goal"]["proof"]["email"], members[dialogue["goal"]["customer"]]["email"]
        assert str(true) not in wrong and wrong not in [member["email"] for member in members.values()]
        assert "proof was wrong" in dialogue["failure"]["text"]


def test_check_finds_misspelt_fields(monkeypatch):
    monkeypatch.setattr("dialogbench.service.checking.TASKS", 3)
    service = club(ignore="update_at")

    @service.tool(writes=True)
    def waive(records, member: str):
        records["members"][member]["fines"] = 0

    @service.tool
    def overdue(records):
        return records["members"].where(dew="2026-04-03")

    warnings = " ".join(db.check(service).warnings)
    assert all(part in warnings for part in ("Did you mean 'fine'", "calls them: overdue", "'update_at'"))
    with pytest.raises(db.Refused, match="Unknown field of members 'dew'.*due"):
        opened(service).call("overdue")


def test_random_ids_are_named_by_check_and_can_be_ignored(monkeypatch):
    monkeypatch.setattr("dialogbench.service.checking.TASKS", 5)

    def with_notes(**settings):
        service = club({"members": MEMBERS, "notes": []}, **settings)

        @service.tool(writes=True)
        def note(records, member: str):
            key = uuid4().hex
            records["notes"][key] = {"id": key, "member": member}

        service.request(
            lambda records, customer, rng: db.Request("Note me.", calls=[(note, {"member": customer["id"]})])
        )
        return service

    assert "set notes.id differently each time. Add it to `ignore`" in db.check(with_notes()).unsolvable[0]
    assert db.check(with_notes(ignore=["notes.id"])).unsolvable == []
