"""Systems, users and trackers in plain Python."""

import asyncio
import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import manual
from test_papermill import without_a_kernel

import dialogbench as db
from dialogbench.acts.task.participants import participant
from dialogbench.runs.loop import Trainer
from dialogbench.runs.run import weights_of
from dialogbench.runs.task import build_task

EXAMPLES = [manual("participants.md", f"class {name}") for name in ("MySystem", "MyUser", "MyTracker", "Wrapped")]
exec(compile("\n\n".join(EXAMPLES), "participants.md", "exec"), MANUAL := {"__name__": __name__, "db": db})
MySystem, MyUser, MyTracker, Wrapped = (MANUAL[name] for name in ("MySystem", "MyUser", "MyTracker", "Wrapped"))
BYE = ["bye", "general", "none", "none"]
BIKE = {
    "bike": {"info": {"kind": "cargo", "size": "small"}, "reqt": ["price"], "book": {"day": "friday", "hours": "2"}}
}
SIGHT = {"sight": {"info": {"kind": "tower"}, "reqt": ["fee"]}}
TINY = {"preset": "smoke", "progress": False, "num_envs": 16, "eval_dialogues": 10, "test_dialogues": 10}


def said(evaluation):
    return [[(turn["sys"], turn["usr"]) for turn in dialogue["turns"]] for dialogue in evaluation.dialogues]


def test_the_manuals_system_and_user_are_short_and_succeed(capsys):
    assert all(len(example.splitlines()) <= 25 for example in EXAMPLES[:2])
    for system, user in [(MySystem, "standard"), ("rule", MyUser), (MySystem, MyUser)]:
        summary = db.evaluate(system, "town", user=user, dialogues=200).summary
        assert summary["success"] >= 0.99 and not summary.get("user_faults")
    exec(manual("participants.md", "user=MyUser"), MANUAL | {"__name__": "__main__"})
    assert min(map(float, capsys.readouterr().out.split())) > 0.5


def test_the_manuals_system_succeeds_on_multiwoz(multiwoz):
    assert db.evaluate(MySystem, "multiwoz", data=multiwoz, user="standard", dialogues=200).summary["success"] >= 0.99


def test_ppo_learns_to_serve_the_manuals_user():
    run = db.train("ppo", user=MyUser, steps=40_000, eval_every=40_000, eval_dialogues=10, test_dialogues=200)
    assert run.result["success"] > 0.95 and run.config["code"]["user"] == run.result["user"]


@pytest.mark.parametrize(("settings", "count"), [({}, 200), ({"noise": 0.3, "user": "mixed"}, 50)])
def test_the_wrapped_rule_system_plays_as_the_compiled_one(settings, count):
    compiled, wrapped = (db.evaluate(system, dialogues=count, **settings) for system in ("rule", Wrapped))
    assert wrapped.dialogues == compiled.dialogues and wrapped.summary["system"].startswith("own:Wrapped#")


def test_participants_are_called_once_a_turn_in_live_dialogues_at_any_batch_size():
    calls = Counter()

    def counted(kind, method):
        def call(self, acts):
            calls[kind.__name__] += 1
            return getattr(kind, method)(self, acts)

        return type(kind.__name__, (kind,), {method: call})

    cast = {"user": counted(MyUser, "respond"), "tracker": counted(MyTracker, "update"), "noise": 0.1}
    played = []
    for parallel in (1, 7):
        calls.clear()
        played.append(db.evaluate(counted(Wrapped, "respond"), dialogues=20, parallel=parallel, **cast))
        turns = sum(len(dialogue["turns"]) for dialogue in played[-1].dialogues)
        capped = sum("capped" in dialogue["turns"][-1] for dialogue in played[-1].dialogues)
        assert (calls["Wrapped"], calls["MyUser"]) == (turns - 20, turns - capped)
        assert calls["MyTracker"] == 2 * (turns - 20)  # the wrapped system has one of its own
    assert said(played[0]) == said(played[1])


def test_async_participants_wait_together_also_inside_a_running_loop():
    waiting, full = Counter(), asyncio.Event()

    def slow(kind):
        async def respond(self, acts):
            waiting["now"] += 1
            waiting["most"] = max(waiting["most"], waiting["now"])
            if waiting["most"] == 40:
                full.set()
            await asyncio.wait_for(full.wait(), 60)
            waiting["now"] -= 1
            return kind.respond(self, acts)

        return type("Slow", (kind,), {"respond": respond})

    async def in_a_notebook():
        return db.evaluate(slow(MySystem), user=slow(MyUser), dialogues=50, parallel=40)

    assert said(asyncio.run(in_a_notebook())) == said(db.evaluate(MySystem, user=MyUser, dialogues=50))
    assert waiting["most"] == 40


@pytest.mark.parametrize("noise", [0, 0.3])
def test_the_engine_and_the_scorer_agree_on_plain_participants_and_their_saved_transcripts(noise):
    for system, cast in [(MySystem, {}), ("rule", {"tracker": MyTracker}), ("guesser", {"user": MyUser})]:
        task = build_task("town", cast | {"noise": noise})
        player = system if isinstance(system, str) else participant("system", system)
        played = task.evaluate(player, "dev", 40, None, 0)
        running = task._play(player, task.user, task.game.goals("dev"), 40, 0, 0, "dev")[0]
        assert running["success"].tolist() == [dialogue["success"] for dialogue in played.dialogues]
        played.save(folder := f"saved-{len(list(Path().iterdir()))}")
        rescored = db.score(folder)
        assert (
            rescored.dialogues == played.dialogues and rescored.summary["fingerprint"] == played.summary["fingerprint"]
        )


def saying(*turns):
    """A user who says these turns, whatever it hears, and then leaves."""

    class Scripted:
        def __init__(self, goal):
            self.turns = iter(turns)

        def respond(self, acts):
            return next(self.turns, [BYE])

    return Scripted


WISHES = [["Inform", "bike", "kind", "cargo"], ["Inform", "bike", "size", "small"]]
PRICE, DETAILS = (
    [["Request", "bike", "price", "?"]],
    [["Inform", "bike", "day", "friday"], ["Inform", "bike", "hours", 2]],
)


@pytest.mark.parametrize(
    ("system", "turns", "fault"),
    [
        ("rule", [WISHES, PRICE, DETAILS], None),
        ("rule", [[[*WISHES[0][:3], "city"], WISHES[1]], PRICE, DETAILS], "gave kind city, but its goal has cargo"),
        ("rule", [WISHES, [[*WISHES[1][:3], size] for size in ("dontcare", "large")], PRICE], "gave size dontcare"),
        ("rule", [WISHES, DETAILS], "left without having asked for price"),
        ("rule", [WISHES, PRICE], "left without having asked for a booking"),
        ("rule", [], "left without having asked"),
        ("silent", [WISHES, PRICE], None),
    ],
)  # fmt: skip
def test_a_users_fault_is_marked_and_counted_apart(system, turns, fault):
    played = db.evaluate(system, user=saying(*turns), goals=[BIKE])
    (dialogue,), summary = played.dialogues, played.summary
    assert dialogue["success"] == (system == "rule" and not fault)
    assert summary["user_faults"] == summary["failures"]["the user's fault"] == bool(fault)
    assert fault in dialogue["user_fault"]["text"] if fault else dialogue["user_fault"] is None
    assert summary["success_without_user_faults"] == (None if fault else summary["success"])


def test_a_user_that_never_says_bye_meets_the_turn_cap():
    endless = saying(*[WISHES] * 99)
    (dialogue,) = db.evaluate("rule", user=endless, goals=[BIKE]).dialogues
    assert len(dialogue["turns"]) == 21 and dialogue["turns"][-1]["usr"] == [BYE] and not dialogue["success"]
    env = db.make(user=endless, num_envs=2)
    assert [bool(env.step("rule").truncated.all()) for _ in range(40)] == ([False] * 19 + [True]) * 2


def test_the_observation_and_the_look_ups_follow_the_tracker():
    class Stubborn:
        def update(self, acts, reply):
            return {"Bike": {"kind": ("city", 0.6), "size": None}} if not reply else {}

    env = db.make(user=saying(WISHES, WISHES), tracker=Stubborn)
    seen = dict(zip(env.observation_names, env.observe()[0][0], strict=True))
    assert (seen["confidence:bike.kind"], seen["filled:bike.size"]) == (pytest.approx(0.6), 0)
    assert not env.step("rule").obs[0, env.observation_names.index("filled:bike.kind")]
    desk = db.responder("rule", tracker=Stubborn)
    assert ["Inform", "bike", "kind", "city"] in desk.respond([*WISHES, ["Request", "bike", "kind", "?"]])


def test_a_tracker_cannot_name_the_entity_in_the_systems_place(bike_shop):
    class Knowing:
        def update(self, acts):
            return {"bike": {"model": "Möwe 1"}}

    class Nameless:
        def respond(self, acts):
            return [["Inform", "bike", "price", "10.50"]]

    schema = bike_shop / "schema.toml"
    schema.write_text(schema.read_text().replace('search = ["kind"', 'search = ["model", "kind"'))
    user, goal = saying([WISHES[0], *PRICE]), {"bike": {"info": {"kind": "cargo"}, "reqt": ["price"]}}
    (dialogue,) = db.evaluate(Nameless, "custom", data=bike_shop, user=user, tracker=Knowing, goals=[goal]).dialogues
    assert dialogue["failure"]["text"] == "no entity was ever named"


def test_acts_may_carry_a_confidence():
    desk = db.responder("rule")
    assert desk.respond([[*WISHES[0], 0.2], WISHES[1]]) == [["Confirm", "bike", "kind", "cargo"]]
    desk.reset()
    assert desk.respond([[*WISHES[0], 0.9], WISHES[1]])[0][:3] == ["Inform", "bike", "model"]
    with pytest.raises(db.DialogbenchError, match="from 0 to 1"):
        desk.respond([[*WISHES[0], 90]])
    heard = []

    class Listener:
        def respond(self, acts):
            heard.append(acts)
            return []

    (dialogue,) = db.evaluate(Listener(), user=saying([[*WISHES[0], 0.4]], PRICE), goals=[BIKE]).dialogues
    assert heard == [[[*WISHES[0], 0.4]], PRICE] and dialogue["turns"][0]["confidence"] == [0.4]


def with_tools(use, goal=BIKE, **settings):
    """What a function makes of a dialogue's tools."""
    results = []

    class Probe:
        def __init__(self, tools):
            results.append(use(tools))

        def respond(self, acts):
            return []

    db.evaluate(Probe, user=saying([]), goals=[goal], **settings)
    return results[0]


@pytest.mark.parametrize(
    ("domain", "written", "meant"),
    [
        ("Inn", {"Area": " Old  Town", "stars": 2.0}, {"area": "old town", "stars": "2"}),
        ("inn", {"stars": "four stars", "area": "any", "prices": None}, {"stars": "4"}),
        ("ferry", {"leaves": "1:05 pm", "day": "Friday"}, {"leaves": "13:05", "day": "friday"}),
    ],
)  # fmt: skip
def test_the_tools_take_values_as_people_write_them(domain, written, meant):
    found, expected, everything = with_tools(
        lambda tools: [tools.search(domain, wish) for wish in (written, meant, {})]
    )
    assert found == expected and 0 < len(found) < len(everything)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tools: tools.search("bikes", {}), "Did you mean 'bike'"),
        (lambda tools: tools.search("bike", {"day": "friday"}), "Valid choices: .*kind"),
        (lambda tools: tools.search("bike", "cargo"), "Expected a dictionary"),
        (lambda tools: tools.book("sight", {}, {}), "only in: diner, inn, ferry, bike"),
    ],
)
def test_a_call_that_can_never_work_stops_the_evaluation_and_says_what_is_allowed(call, message):
    with pytest.raises(db.DialogbenchError, match=f"dialogue 0, turn 1: .*{message}"):
        with_tools(call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tools: tools.call("search_bikes"), "Did you mean 'search_bike'"),
        (lambda tools: tools.search("ferry", {"leaves": "soon"}), "a bound (at or after)"),
        (lambda tools: tools.book("bike", tools.search("bike")[0], {"day": "friday"}), "also needs: hours"),
        (lambda tools: tools.book("bike", tools.search("bike")[0], {"day": "monday", "hours": 2}), "friday, saturday"),
        (lambda tools: tools.book("bike", "Pegasus", {"day": "friday", "hours": 2}), "No row of bike"),
        (lambda tools: tools.book("bike", {"kind": "cargo"}, {"day": "friday", "hours": 2}), "Give a whole row"),
    ],
)
def test_an_uncaught_refusal_fails_that_dialogue_alone(call, message):
    class Careless(MySystem):
        def respond(self, acts):
            return call(self.tools) if acts[0][1] == "bike" else super().respond(acts)

    failed, served = db.evaluate(Careless, goals=[BIKE, SIGHT]).dialogues
    assert served["success"] and failed["failure"]["cause"] == "uncaught tool error"
    assert message in failed["failure"]["text"]


def test_only_the_tools_make_a_booking():
    class Bluffer(MySystem):
        def __init__(self, tools):
            super().__init__(tools)
            tools.book = lambda *_: "00000003"

    (dialogue,) = db.evaluate(Bluffer, user=MyUser, goals=[BIKE]).dialogues
    assert dialogue["failure"]["cause"] == "false statement" and not dialogue["bookings"]


@pytest.mark.parametrize("parallel", [4, 1024])
@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: {}["x"], "KeyError: 'x'"), (lambda: "Hello", "Expected a list")]
)
def test_an_exception_names_the_dialogue_and_the_turn_and_keeps_the_finished_ones(parallel, fault, message):
    class Fragile(MyUser):
        def respond(self, acts):
            return fault() if acts and "sight" in self.goal else super().respond(acts)

    goals = [BIKE] * 6 + [SIGHT] + [BIKE] * 3
    with pytest.raises(db.DialogbenchError, match=f"user Fragile failed in dialogue 6, turn 1: {message}") as caught:
        db.evaluate("rule", user=Fragile, goals=goals, parallel=parallel)
    kept = [dialogue["id"] for dialogue in caught.value.dialogues]
    assert kept[:6] == [0, 1, 2, 3, 4, 5] and 6 not in kept and caught.value.__cause__
    (path,) = Path("runs").glob("unfinished-*.jsonl")
    assert path.name in str(caught.value) and db.score(path).summary["success"] == 1


def test_a_run_with_a_user_and_a_tracker_resumes_exactly(monkeypatch):
    class Inventive(MyUser):
        def say(self, intent, values, awaiting):
            return super().say(intent, {slot: value.upper() for slot, value in values.items()}, awaiting)

    settings, log = TINY | {"user": Inventive, "tracker": MyTracker, "steps": 1024, "eval_every": 512}, Trainer._log
    settings |= {"clone_steps": 64, "demonstration_steps": 64}
    whole = db.train("ppo", run_dir="whole", **settings)

    def crashing(trainer, *arguments):
        assert trainer.position.step < 1000, "crash"
        log(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="crash"):
        patch.setattr(Trainer, "_log", crashing)
        db.train("ppo", run_dir="broken", **settings)
    assert weights_of(db.load("broken"), "last")[0] == 512
    resumed = db.train("ppo", run_dir="broken", **settings)
    torch.testing.assert_close(*(weights_of(run, "last")[1] for run in (whole, resumed)), rtol=0, atol=0)


def test_edited_code_changes_the_fingerprint_or_the_run_and_is_never_run_unasked():
    Path("mine.py").write_text("\n\n".join(EXAMPLES[:3]))
    cast = {"user": "mine.py:MyUser", "tracker": "mine.py:MyTracker"}
    run, first = db.train("mle", **TINY | cast), db.evaluate("mine.py:MySystem", dialogues=10, **cast).summary
    assert db.evaluate(run, dialogues=10).summary["fingerprint"] == first["fingerprint"] == run.result["fingerprint"]
    Path("mine.py").write_text("\n\n".join([*EXAMPLES[:3], "open('ran', 'w').close()"]))
    assert "own:MyUser" in db.show(run)._repr_html_() and not db.explore(run).panel(1).errors
    with pytest.raises(db.DialogbenchError, match="not at hand, or has changed"):
        db.evaluate(run)
    assert not Path("ran").exists()
    second = db.evaluate("mine.py:MySystem", dialogues=10, **cast).summary
    assert all(first[key] != second[key] for key in ("fingerprint", "system", "tracker"))
    with pytest.raises(db.DialogbenchError, match="different settings"):
        db.train("mle", run_dir=run.path, **TINY | cast)


def test_compare_and_crossplay_take_classes_and_files():
    Path("mine.py").write_text("\n\n".join(EXAMPLES[:3]))
    arms = {
        "class": MySystem,
        "file": "mine.py:MySystem",
        "tracked": {"agent": "rule", "tracker": MyTracker},
        "mle": "mle",
    }
    rows = db.compare(arms, [0], user=MyUser, **TINY).rows
    assert [(row["arm"], row["seeds"]) for row in rows] == [("class", 0), ("file", 0), ("tracked", 0), ("mle", 1)]
    assert [row["success"] for row in rows[:3]] == [1, 1, 1]
    assert [row["arm"] for row in db.compare("mine.py:MySystem,silent", test_on={"dialogues": 5}).rows] == [
        "MySystem",
        "silent",
    ]
    cells = db.crossplay([MySystem, "silent"], ["standard", MyUser], dialogues=10, tries=2).rows
    assert [(c["system"], c["user"], c["success"]) for c in cells] == [
        ("MySystem", "standard", 1), ("MySystem", "MyUser", 1), ("silent", "standard", 0), ("silent", "MyUser", 0)
    ]  # fmt: skip
    assert db.crossplay("mine.py:MySystem", "mine.py:MyUser", tracker=MyTracker, dialogues=5).rows[0]["pass_k"] == 1


def test_the_stepper_plays_branches_and_replays_them():
    bench = db.explore(task="town", system=MySystem, user=MyUser, tracker=MyTracker)
    stepper, played = bench.panel(0), db.evaluate(MySystem, user=MyUser, tracker=MyTracker, split="dev", dialogues=3)
    assert (bench.choices.system.value, bench.choices.user.value) == ("MySystem", "MyUser")
    line = stepper.lines[0][1]
    assert line.dialogue() == played.dialogues[0]
    for index in range(len(line.moments)):  # a branch from any point goes the same way, and books only once
        assert line.played_on(index).dialogue() == played.dialogues[0]
    refused = BIKE["bike"] | {"fail_book": {"day": "saturday"}}
    for saved in (played, db.evaluate(MySystem, tracker=MyTracker, goals=[{"bike": refused}])):
        line = stepper.page.open(saved.dialogues[0])
        assert line.restored and line.played_on(len(line.moments) - 3).dialogue() == saved.dialogues[0]
    assert not stepper.errors and not bench.panel(1).errors and not bench.errors


def test_the_order_of_keys_does_not_change_a_fingerprint():
    played = db.evaluate("rule", dialogues=20)
    Path("sorted.jsonl").write_text("\n".join(json.dumps(dialogue, sort_keys=True) for dialogue in played.dialogues))
    assert db.score("sorted.jsonl").summary["fingerprint"] == played.summary["fingerprint"]


def test_a_factory_and_a_policy_are_told_apart():
    class Tuned(MySystem):
        def __init__(self, tools, depth):
            super().__init__(tools)

    for system in (partial(Tuned, depth=2), lambda tools: Tuned(tools, 2)):
        assert db.evaluate(system, dialogues=5).summary["success"] == 1
    assert "system" not in db.evaluate(lambda obs, mask: np.zeros_like(mask), dialogues=5).summary


def test_the_notebooks_take_files():
    Path("mine.py").write_text("\n\n".join(EXAMPLES[:3]))
    cast = {"user": "mine.py:MyUser", "tracker": "mine.py:MyTracker"}
    _, html = without_a_kernel("evaluate", agent="mine.py:MySystem", dialogues=5, **cast)
    assert all(part in html for part in ("Success 1.000", "own:MySystem#", "own:MyUser#", "own:MyTracker#"))
