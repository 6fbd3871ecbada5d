"""The parser, the checker, and graphs of unusual shapes."""

import builtins
import json
import math
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from conftest import shared
from hypothesis import given, settings
from hypothesis import strategies as st
from tree_graphs import TRIP, write_graph

import dialogbench as db
from dialogbench.runs.plan import make_plan
from dialogbench.tree.data.expressions import Expression, Template
from dialogbench.tree.data.folder import EXAMPLE, read_graph_folder
from dialogbench.tree.data.typed_values import understand

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
PIECES = ["{{", "}}", "(", ")", "X", "S", "B", "T.F(", ",", ".", "+", "-", "*", "/", "0", "7", "1e999", "9" * 400, '"']
PIECES += [
    "==",
    "<",
    "!=",
    " AND ",
    " or ",
    "TRUE",
    '"a"',
    "__import__('os')",
    "S.__class__",
    "lambda",
    "\n",
    "\0",
    "é",
]
texts = st.text(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
formulas = st.recursive(
    st.sampled_from(["X", "S", "B", "0", "2.5", '"a"', "TRUE", "UNSET", "9" * 300]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "==", "<", "AND", "OR"]), inner)
        | st.builds("T.F({})".format, inner)
    ),
    max_leaves=6,
)
VALUES, TABLES = {"X": 3.0, "S": "a", "B": True}, {"T.F": lambda keys: {"a": "12"}[keys[0] if keys else None]}


@seeded
@given(texts | formulas)
def test_any_text_gives_a_value_or_a_located_error_and_runs_no_code(text):
    Expression.parse("1")  # the parser is built before the guards go up
    readers = [
        lambda: Expression.parse(text).value(VALUES, TABLES),
        lambda: Expression.parse(text).holds(VALUES, TABLES),
        lambda: Template.parse(text).fill(VALUES, TABLES),
        lambda: Template.parse(f"a {{{{{text}}}}} b").fill(VALUES, TABLES),
    ]
    guard = mock.Mock(side_effect=AssertionError("code was run"))
    for read in readers:
        try:
            with mock.patch.multiple(builtins, eval=guard, exec=guard, compile=guard, open=guard):
                value = read()
        except db.DialogbenchError as error:
            assert 1 <= int(re.match(r"column (\d+): ", str(error))[1]) <= len(text) + 9
        else:
            assert isinstance(value, bool | str) or math.isfinite(value)


@settings(seeded, max_examples=30)
@given(*[st.integers(1, 99)] * 4)
def test_arithmetic_keeps_its_usual_precedence(a, b, c, d):
    assert Expression.parse(f"{a} - {b} * {c} / -{d} - {a}").value({}, {}) == pytest.approx(b * c / d)
    assert Expression.parse(f"{a}<{b} OR {b}>={c} AND {c}!={d}").holds({}, {}) == (a < b or (b >= c and c != d))


@pytest.mark.parametrize("text", ["(" * 900 + "1" + ")" * 899, "-" * 1500 + "1", "1+" * 900 + "1", "1" * 5000])
def test_huge_expressions_are_refused(text):
    with pytest.raises(db.DialogbenchError, match="^column"):
        Expression.parse(text)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"forms": ("i", "Online.", "nowhere")}, "node forms: an edge leads to node nowhere"),
        ({"more": ("?", "More?", {"Yes": "menu", "No": None})}, "node more: answer 'No' has no edge"),
        (
            {"test": ("if", "{{DAYS", {"=> 3}}": "short", ">= 10}}": "long"})},
            "node test, condition 'DAYS => 3': column",
        ),
        ({"test": ("if", "{{DAYS", {'< "few"}}': "long"})}, "node test: a condition cannot be worked out"),
        ({"test": ("if", "{{WEEKS", {"> 1}}": "long"})}, "node test: no node sets WEEKS"),
        ({"short": ("i", "{{ RATES.DAY(DAYS) }}", "more")}, "node short: RATES.DAY needs a table"),
        ({"short": ("i", "{{ DAYS", "more")}, "node short, text: column 1"),
        ({"lost": ("i", "Alone.", None, ["Anyone?"])}, "node lost: it has questions, but is unreachable: no edges"),
        ({"test": ("if", "{{DAYS", {"> 5}}": "short", ">= 10}}": "long"})}, "node long: .* cannot hold together"),
        ({"menu": ("?", "Which?", {"Money": "test"})}, "node long: .* tested before it is set"),
    ],
)
def test_each_fault_is_named_by_its_node(tmp_path, changes, fault):
    folder = write_graph(tmp_path, TRIP | changes)
    assert [found for found in db.check_graph(folder).faults if re.search(fault, found)]
    with pytest.raises(db.DialogbenchError, match=fault):
        db.train("dqn", "tree", data=folder, encoder="ngrams", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@settings(seeded, max_examples=40)
@given(st.data())
def test_a_damaged_graph_file_never_crashes_the_checker(tmp_path_factory, data):
    folder = write_graph(tmp_path_factory.mktemp("graph"), TRIP)
    holder = record = json.loads((folder / "train_graph.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or not holder[key] or data.draw(st.integers(0, 4)) == 4:
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, 7, "", "menu", "logicNode", [], {}, [1], "\ud800"]))
    (folder / "train_graph.json").write_text(json.dumps(record))
    try:
        faults = db.check_graph(folder).faults
    except db.DialogbenchError as error:
        assert "train_graph.json" in str(error)
    else:
        assert (
            faults or db.evaluate("oracle", "tree", data=folder, encoder="ngrams", dialogues=2).summary["success"] == 1
        )


def goal(name):
    return ("i", f"All about {name}.", None, [f"What of {name}?"])


DIAMONDS = {
    name: node
    for i in range(14)
    for name, node in {
        f"ask{i}": ("v", "Well?", {f"{{{{V{i}=BOOLEAN}}}}": f"if{i}"}),
        f"if{i}": ("if", f"{{{{V{i}", {"== TRUE}}": f"ask{i + 1}", "== FALSE}}": f"ask{i + 1}"}),
    }.items()
}
SHAPES = {
    "one node": {"only": goal("it")},
    "no variables": {"menu": ("?", "Which?", {"A": "a", "B": "b"}), "a": goal("a"), "b": goal("b")},
    "opens with an update": {"set": ("=", "DAYS(NUMBER) := 12", "test"), **TRIP},
    "opens with a variable": {"days": TRIP["days"], **TRIP},
    "every node joined to every other": {
        f"n{i}": ("?", f"Room {i}", {f"to {j}": f"n{j}" for j in range(12)}, [f"Where is {i}?"]) for i in range(12)
    },
    "two variables compared": {
        "a": ("v", "A?", {"{{A=NUMBER}}": "b"}),
        "b": ("v", "B?", {"{{B=TIMESPAN}}": "if"}),
        "if": ("if", "{{A", {"* 2 > B + 7 AND B != 3}}": "x", "== B}}": "y"}),
        "x": goal("x"),
        "y": goal("y"),
    },
    "16,384 paths": DIAMONDS | {"ask14": ("if", "{{V0", {"== FALSE AND V1 == FALSE}}": "x"}), "x": goal("x")},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_oracle_solves_a_graph_of_any_shape(tmp_path, shape):
    where = {"data": write_graph(tmp_path, SHAPES[shape]), "encoder": "ngrams"}
    assert db.evaluate("oracle", "tree", dialogues=30, **where).summary["success"] == 1
    env = db.make("tree", num_envs=8, **where)
    assert all(math.isfinite(env.step("random").obs.sum()) for _ in range(15))


@pytest.mark.parametrize(("name", "questions"), [("en/reimburse", 173), ("de/reimburse", 173), ("en/onboarding", 117)])
def test_every_public_question_is_drawn_and_the_oracle_answers_it(name, questions):
    data = shared(f"data/cts/{name}")
    assert db.check_graph(data).questions["test"] == questions
    played = db.evaluate("oracle", "tree", data=data, encoder="ngrams", dialogues=2 * questions)
    assert played.summary["success"] == 1
    assert len({(d["goal"], d["opening"]) for d in played.dialogues if d["user"] == "free"}) == questions
    taught, held_out = (played._task.game.texts(split, "split")[0] for split in ("train", "dev"))
    assert {*taught.questions, *held_out.questions} == {*played._task.game.folder.train.questions}
    assert not {*taught.questions} & {*held_out.questions}
    for split, texts in (("train", taught), ("dev", held_out)):
        oracle = played._task.evaluate("oracle", split, len(texts.questions) * 2, None, 0)
        assert oracle.summary["success"] == 1 and {d["goal"] for d in oracle.dialogues} == {
            played._task.game.graph.nodes[place].id for place, _ in texts.questions
        }


def test_the_public_tables_and_word_lists_serve_a_person():
    english, german = (read_graph_folder(shared(f"data/cts/{language}/reimburse")) for language in ("en", "de"))
    assert english.tables["PERDIEM.AMOUNT"](["Spain", "Toledo"]) == "26"
    assert understand(english, "COUNTRY", "I'm off to the ivory coast") == "Côte d'Ivoire"
    assert understand(english, "CITY", "Milano") == "Milan"
    assert understand(german, "REISE_DAUER", "vom dritten bis zum fünften März") == 72
    assert understand(german, "PRIVAT_AUFENTHALT", "Nein, eher nicht") is False


def test_unseen_drops_repeated_test_text_and_joint_is_labelled(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "graph")
    (folder / "test_answers.json").rename(folder / "Test_Answers.JSON").write_text(
        json.dumps({f"topic.{i}": ["RETURNS", "new words"] for i in range(5)})
    )
    results = {
        texts: db.evaluate("oracle", "tree", data=folder, encoder="ngrams", texts=texts, dialogues=60)
        for texts in ("split", "unseen", "joint")
    }
    openings = {texts: {d["opening"] for d in result.dialogues[1::2]} for texts, result in results.items()}
    assert openings["split"] == {"RETURNS", "new words"} and openings["unseen"] == {"new words"}
    assert len(openings["joint"]) > 5 and "trained on" in results["joint"]._task.notes()[0]
    assert len({result.summary["fingerprint"] for result in results.values()}) == 3


def test_a_graph_from_the_editor_with_generated_questions():
    folder = Path(shutil.copytree(EXAMPLE, "graph"))
    before, graph = db.check_graph(folder), (folder / "train_graph.json").read_text()
    (folder / "train_graph.json").write_text(graph.replace("{{ ", "{{&nbsp;"))
    asked = [
        node for node in json.loads((folder / "test_graph.json").read_text())["nodes"] if "questions" in node["data"]
    ]
    leaked = [{"dialog_node_key": n["id"], "text": q["text"]} for n in asked for q in n["data"]["questions"]]
    (folder / "train_questions.json").write_text(json.dumps(dict(enumerate(leaked))))
    after = db.check_graph(folder)
    assert "{{ " in graph and not after.faults and after.questions["train"] == before.questions["train"] + len(leaked)
    assert set(after.warnings) - set(before.warnings) == {
        f"{len(leaked)} of the {len(leaked)} test questions also occur in train."
    }


def test_a_graph_with_other_line_ends_is_the_same_data():
    def content():
        return make_plan({"task": "tree", "encoder": "ngrams", "data": "graph"}).task._content()

    fees = Path(shutil.copytree(EXAMPLE, "graph"), "FEES.csv")
    before = content()
    fees.write_bytes(b"\r\n".join(fees.read_bytes().splitlines()))
    assert content() == before
    fees.write_bytes(fees.read_bytes().replace(b"4", b"5"))
    assert content() != before
