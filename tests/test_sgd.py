"""Schema-Guided Dialogue: the reader on a small invented service, and the world on the published files."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import shared
from test_download import server  # noqa: F401
from test_learners import QUICK, final_weights

import dialogbench as db
from dialogbench.acts.data.sgd import files, world
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.game import Game
from dialogbench.acts.env.protocols import GROUNDED, ActSettings
from dialogbench.acts.scoring.facts import read_facts
from dialogbench.acts.scoring.wishes import score_wishes
from dialogbench.acts.task.worlds import load_game
from dialogbench.core.registry import ALGORITHMS
from dialogbench.tables.download import checksum

SCHEMA = {
    "service_name": "Tea_1",
    "intents": [
        {"name": "FindTea", "is_transactional": False, "required_slots": ["leaf"], "optional_slots": {}},
        {"name": "OrderTea", "is_transactional": True, "required_slots": ["name"], "optional_slots": {"cups": "1"}},
    ],
}
TEAS = [{"name": name, "leaf": "green", "price": price} for name, price in (("Meadow", "3"), ("Möss", "4"))]
GOAL = {"info": {"leaf": "green"}, "book": {"intent": "OrderTea", "cups": "2"}, "reqt": ["name", "price"]}
GOAL["another"] = {"name": "1"}


def frame(*acts, intent=None, call=None, results=()):
    actions = [{"act": act, "slot": slot, "canonical_values": values} for act, slot, *values in acts]
    content = {"service": "Tea_1", "actions": actions} | ({"state": {"active_intent": intent}} if intent else {})
    if call:
        content |= {"service_call": {"method": call[0], "parameters": call[1]}, "service_results": results}
    return {"frames": [content]}


TURNS = [
    frame(("INFORM_INTENT", "intent", "FindTea"), ("INFORM", "leaf", "green"), intent="FindTea"),
    frame(("OFFER", "name", "Meadow"), call=("FindTea", {"leaf": "green"}), results=TEAS),
    frame(("REQUEST_ALTS", ""), intent="FindTea"),
    frame(("OFFER", "name", "Möss")),
    frame(("REQUEST", "price"), intent="FindTea"),
    frame(("INFORM", "price", "4")),
    frame(("SELECT", ""), ("INFORM_INTENT", "intent", "OrderTea"), ("INFORM", "cups", "2"), intent="OrderTea"),
    frame(("CONFIRM", "name", "Möss"), ("CONFIRM", "cups", "2")),
    frame(("AFFIRM", ""), intent="OrderTea"),
    frame(("NOTIFY_SUCCESS", ""), call=("OrderTea", {"name": "Möss", "cups": "2"}), results=TEAS[1:]),
]


@pytest.fixture
def teashop(monkeypatch):
    monkeypatch.setattr(world, "cache_folder", lambda: Path("cache"))
    Path("tea/train").mkdir(parents=True)
    dialogues = [{"dialogue_id": f"1_{i}", "services": ["Tea_1"], "turns": TURNS} for i in range(40)]
    Path("tea/train/schema.json").write_text(json.dumps([SCHEMA]))
    Path("tea/train/dialogues_001.json").write_text(json.dumps(dialogues))
    return {"task": "sgd", "data": "tea", "services": "tea_1"}


def game_of(settings):
    return load_game("sgd", ActSettings.parse({name: value for name, value in settings.items() if name != "task"}))


def goals_met(world, count):
    """How many of the first logged dialogues meet their own goals. They give references as row numbers."""
    game = Game(world, replace(GROUNDED, opaque_references=False))
    return sum(not score_wishes(game, log, read_facts(game, log))[1] for log in world.corpus()[:count])


def test_a_folder_and_its_archives_are_one_world_which_is_mined_once(teashop, monkeypatch):
    game = game_of(teashop)
    assert game.goals("test")[0] == {"Tea_1": GOAL} and goals_met(game.world, 1)
    for kind, root in (("xztar", "tea"), ("zip", ".")):
        archive = shutil.make_archive(f"{kind}/packed", kind, root, "tea" if root == "." else ".")
        for data in (archive, kind):
            assert game_of(teashop | {"data": data}).world.hashes == game.world.hashes
    for kept in Path("cache/sgd-worlds").glob("*.json"):
        kept.write_text("{")
    assert world.read_sgd(Path("tea"), ["Tea_1"]).hashes == game.world.hashes
    monkeypatch.setattr(world, "read_source", None)
    assert world.read_sgd(Path("tea"), ["Tea_1"]).hashes == game.world.hashes


def test_bad_files_and_services_are_named(teashop):
    Path("empty").mkdir()
    whole = Path(shutil.make_archive("whole", "xztar", "tea")).read_bytes()
    Path("cut.tar.xz").write_bytes(whole[: len(whole) // 2])
    Path(shutil.copytree("tea", "odd"), "train/dialogues_002.json").write_text('[{"turns": 3}]')
    for changes, message in [
        ({"services": "Tee_1"}, "Did you mean 'Tea_1'"),
        ({"data": "empty"}, "must hold SGD's train/"),
        ({"data": "cut.tar.xz"}, "cut.tar.xz is .*cut short or damaged"),
        ({"data": "odd"}, "dialogues_002.json: it is not in SGD's format"),
        ({"task": "town", "data": None}, "belongs to task sgd"),
        ({"protocol": "convlab2"}, "multiwoz only"),
    ]:
        with pytest.raises(db.DialogbenchError, match=message):
            db.make(**teashop | changes)


def test_it_is_downloaded_when_no_data_is_given(teashop, server, monkeypatch):  # noqa: F811
    sums = {f"train/{path.name}": checksum(path.read_bytes(), "sha256") for path in Path("tea/train").iterdir()}
    server.answer = lambda path: (200, Path("tea" + path).read_bytes(), None)
    for name, value in {"URL": server.url, "read_json": lambda _: sums, "cache_folder": Path("cache").resolve}.items():
        monkeypatch.setattr(files, name, value)
    assert db.evaluate("rule", **teashop | {"data": None}).summary["success"] == 1 and len(server.asked) == 2


def test_a_transaction_needs_a_confirmation_and_a_yes(teashop):
    game = game_of(teashop)
    talk = Conversation(game, ActSettings(), {"Tea_1": GOAL})
    talk.user_moves()
    while not any(act[2] == "cups" for act in talk.turns[-1]["usr"]):
        talk.reply("rule")
    told = [act[3] for turn in talk.turns for act in turn["sys"] if act[2] == "name"]
    assert [*dict.fromkeys(told)] == ["Meadow", "Möss"]
    assert not talk.mask[0, game.spec.action_names.index("Booking-Book-Ref-1")]
    hasty = talk.copy()
    hasty.reply([["Book", "Booking", "Ref", "00000001"]])
    assert not hasty.ended and not hasty.verdict()["success"]
    assert {act[0] for act in talk.reply("rule")} == {"Affirm"}
    assert talk.play("rule").verdict()["success"] and talk.transcript()["bookings"][0]["row"]["name"] == "Möss"


@pytest.mark.parametrize("algo", ["dqn", "dqfd", "mle", "pg", "ppo", "gdpl", "madpl", "crl", "iterdpl"])
def test_every_learner_runs(teashop, algo):
    settings = teashop | QUICK | {"steps": 2000, "num_envs": 32}
    settings |= {"critic_lead": 0} if ALGORITHMS[algo].two_sided else {}
    run, slower = db.train(algo, **settings), db.train(algo, **settings, lr=1e-5)
    assert not final_weights(run).equal(final_weights(slower))  # losses vary by batch even if nothing is learned
    acts = [act for dialogue in run.dialogues for turn in dialogue["turns"] for act in turn["sys"] + turn["usr"]]
    assert {act[1] for act in acts} - {"general", "Booking"} == {"Tea_1"}
    losses = [row.get("loss", row.get("grad_norm")) for row in run.metrics if row["kind"] == "train"]
    assert len(set(losses) - {None}) > 1 and run.result["steps"] >= 2000


def test_the_published_files():
    sgd = {"task": "sgd", "data": shared("data/sgd")}
    game = game_of(sgd)
    sizes = [len(game.goals(split)) for split in ("train", "dev", "test")]
    assert 2800 < sum(sizes) < 3100 and [round(10 * size / sum(sizes)) for size in sizes] == [7, 1, 2]
    assert [db.evaluate(system, **sgd).summary["success"] for system in ("rule", "silent")] == [1, 0]
    assert goals_met(game.world, 500) > 425
    with tarfile.open(*files.sgd_files(sgd["data"])) as archive:
        first = next(member for member in archive if member.name.endswith(".json"))
        known = json.loads(Path(files.__file__).with_name("checksums.json").read_text())
        assert checksum(archive.extractfile(first).read(), "sha256") == known[first.name]


def test_the_download_is_whole_and_an_older_run_keeps_the_files_that_it_had(teashop, monkeypatch):
    asked = []
    monkeypatch.setattr(files, "fetch", lambda url, checksums, folder: asked.append(len(checksums)) or Path("tea"))
    settings = {"task": "sgd", "services": "tea_1", "preset": "smoke", "run_dir": "run", "progress": False}
    db.train("mle", **settings)
    assert set(asked) == {3 + files.PUBLISHED_FILES}
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"format": 1}))
    asked.clear()
    db.evaluate("run", dialogues=2)
    db.train("mle", **settings)
    assert set(asked) == {3 + 137}
