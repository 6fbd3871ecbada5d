"""Corpora and predictions, as their authors publish them."""

import json
import zipfile
from pathlib import Path

import pytest

import dialogbench as db
from dialogbench.acts.data.multiwoz import read_multiwoz
from dialogbench.acts.data.sgd.world import read_sgd
from dialogbench.acts.data.transcripts import goal_of
from dialogbench.acts.data.unified import read_unified


def write(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))
    return path


def unified(**files):
    with zipfile.ZipFile("data.zip", "w") as packed:
        for name, value in files.items():
            packed.writestr(f"data/{name}.json", json.dumps(value))
    return Path("data.zip")


def test_a_unified_corpus_with_bounds_and_a_domain_without_a_table():
    slots = {"bus": ["to", "leave at", "bus id", "fare", "stop"], "cab": ["to", "plate"], "desk": ["phone"]}
    ontology = {"domains": {name: {"slots": dict.fromkeys(own, {})} for name, own in slots.items()}}
    ontology["state"] = {"bus": {"to": "", "leave at": ""}, "cab": {"to": ""}}
    goal = {"inform": {"bus": {"to": "Ely", "leave at": "9:00"}, "cab": {"to": "the mill"}, "desk": {}}}
    goal["request"] = {"bus": {"fare": "", "stop": ""}, "cab": {"plate": ""}, "desk": {"phone": ""}}
    told = {"intent": "inform", "domain": "cab", "slot": "plate", "value": "AB12"}
    turns = [{"speaker": "system", "dialogue_acts": {"non-categorical": [told]}}]
    tables = {"bus_db": [{"to": "Ely", "leaveAt": at, "busID": at[:2], "fare": at[1]} for at in ("08:30", "09:10")]}
    tables |= {"cab_db": {"colours": ["red"]}, "desk_db": [{"phone": "0123"}]}
    dialogues = [{"data_split": split, "goal": goal, "turns": turns} for split in ("train", "validation", "test")]
    archive = unified(ontology=ontology, dialogues=dialogues, **tables)
    played = db.evaluate("rule", "custom", data=archive)
    said = {tuple(act[1:]) for turn in played.dialogues[0]["turns"] for act in turn["sys"]}
    assert played.summary["success"] == 1 and {("bus", "fare", "9"), ("cab", "plate", "AB12")} <= said
    assert read_unified(archive).notes == ("bus_db.json has no stop, so the right answer is always `unknown`.",)

    for_training_only = read_unified(unified(ontology=ontology, dialogues=dialogues[:1], **tables))
    assert list(for_training_only.by_name) == ["bus", "desk"] and "cab has no table" in for_training_only.notes[1]
    with pytest.raises(db.DialogbenchError, match="no domain"):
        read_unified(unified(ontology={"domains": {}, "state": {}}, dialogues=[]))


def small_multiwoz():
    """In MultiWOZ's layout. As in its authors' files, the police and the hospital lack some columns."""
    place = {"address": "4 quay side", "area": "east", "phone": "01632960417", "postcode": "qx41ab"}
    journey = {"departure": "fenwick", "destination": "oxley", "day": "tuesday"}
    train = journey | {"price": "7 pounds", "duration": "35 minutes"}
    lodge = {"type": "guesthouse", "pricerange": "moderate", "parking": "no", "internet": "yes", "stars": "4"}
    tables = {
        "attraction": [place | {"name": "tide mill", "type": "museum", "entrance fee": "free", "pricerange": "free"}],
        "restaurant": [place | {"name": "the samphire", "food": "seafood", "pricerange": "expensive"}],
        "hotel": [place | lodge | {"name": "heron lodge"}],
        "train": [
            train | {"trainID": "TR4100", "leaveAt": "08:05", "arriveBy": "08:40"},
            train | {"trainID": "TR4200", "leaveAt": "19:05", "arriveBy": "19:40"},
        ],
        "police": [{"name": "quay police station", "address": "9 quay side", "phone": "01632960999"}],
        "hospital": [{"department": "x-ray", "phone": "01632960888"}],
        "taxi": [{"taxi_types": ["estate"], "taxi_colors": ["grey"]}],
    }
    for name, rows in tables.items():
        write(f"mw/db/{name}_db.json", rows)
    wish = journey | {"arriveBy": "09:00"}
    asks = {"text": "which train gets me to oxley by 09:00 ?", "dialog_act": {"Train-Request": [["Id", "?"]]}}
    tells = {"text": "TR4100 does .", "dialog_act": {"Train-Inform": [["Id", "TR4100"]]}}
    tells |= {"metadata": {"train": {"semi": wish, "book": {"booked": []}}}}
    log = [asks | {"metadata": {}, "span_info": []}, tells | {"span_info": [["Train-Inform", "Id", "TR4100", 0, 0]]}]
    goal = {"train": {"info": wish, "reqt": ["trainID"]}, "message": ["You need a train."]}
    for split, name in {"train": "A1", "val": "V1", "test": "T1"}.items():
        write(f"mw/{split}.json", {name: {"goal": goal, "log": log}})
    Path("mw/sys_da_voc.txt").write_text("Train-Inform-Id-1\n")
    Path("mw/usr_da_voc.txt").write_text("Train-Request-Id-?\n")
    return Path("mw")


def test_multiwoz_as_its_authors_publish_it():
    folder = small_multiwoz()
    train = json.loads((folder / "train.json").read_text())
    name, dialogue = next(iter(train.items()))
    unlabelled = dialogue | {"log": [{"text": "hello", "metadata": {}}] * 2}
    write(folder / "train.json", {"BARE": unlabelled, name: dialogue})
    world = read_multiwoz(folder)
    assert world.by_name["police"].columns["postcode"] == [""] and "police table has no postcode" in world.notes[1]
    assert len(world.goals["train"]) == 2 and len(world.corpus()) == 1 and "1 dialogues lack acts" in world.notes[2]
    assert world.notes[2].endswith("BARE.")

    trip = {"info": {"day": "monday"}, "book": {"people": "2"}}
    flagged = {"train": trip | {"book": {"people": "2", "invalid": True}}, "hotel": {}, "message": ["A train."]}
    assert goal_of(world, flagged) == {"train": trip}
    with pytest.raises(db.DialogbenchError, match="Did you mean 'train'"):
        goal_of(world, {"trian": trip, "message": []})


def sgd(slot):
    """People find a tea and order it, or order one that no search has found."""

    def turn(intent, acts, parameters=None, result=None):
        actions = [{"act": act, "slot": name, "canonical_values": [value]} for act, name, value in acts]
        call = {"service_call": {"method": intent, "parameters": parameters}, "service_results": [result]}
        frame = {"service": "Tea_1", "actions": actions} | (call if result else {"state": {"active_intent": intent}})
        return {"frames": [frame]}

    def dialogue(number):
        row = {"tea": "Moss" if number % 2 else "Smoke", slot: "gift"}
        find = [turn("Find", [("INFORM", slot, "gift")]), turn("Find", [("OFFER", "tea", "Moss")], {slot: "gift"}, row)]
        order = [turn("Order", [("INFORM_INTENT", "intent", "Order")])]
        order += [turn("Order", [("NOTIFY_SUCCESS", "", "")], {"tea": row["tea"], "cups": "2"}, row | {"cups": "2"})]
        return {"dialogue_id": number, "services": ["Tea_1"], "turns": find * (number % 2) + order}

    intents = [
        {"name": name, "is_transactional": name == "Order", "required_slots": needs, "optional_slots": {}}
        for name, needs in (("Find", [slot]), ("Order", ["tea", "cups"]))
    ]
    write("sgd/train/schema.json", [{"service_name": "Tea_1", "intents": intents}])
    write("sgd/train/dialogues_001.json", list(map(dialogue, range(40))))
    return Path("sgd")


def test_sgd_with_a_slot_called_intent_and_bookings_without_a_search(monkeypatch):
    monkeypatch.setattr("dialogbench.acts.data.sgd.world.cache_folder", Path.cwd)
    world = read_sgd(sgd("intent"), ["Tea_1"])
    assert world.domains[0].columns == {"intent": ["gift", "gift"], "tea": ["Moss", "Smoke"]}
    assert [slot.name for slot in world.domains[0].having("book")] == ["transaction", "cups"]
    assert "partial: it has 1 of the 181 files" in world.notes[0]
    summary = db.evaluate("rule", "sgd", data="sgd", services="Tea_1").summary
    assert summary["success"] == 1 and summary["goals_set_aside"] == 0

    Path("sgd/train/schema.json").rename("sgd/schema.json")
    with pytest.raises(db.DialogbenchError, match="sgd is laid out as MultiWOZ 2.2"):
        read_sgd(Path("sgd"))


def test_predicted_times_and_ids_that_the_corpus_lacks():
    data = small_multiwoz()

    def scored(time, **others):
        state = {"train": {"departure": "fenwick", "destination": "oxley", "day": "tuesday", "arriveBy": time}}
        path = write("p.json", {"t1": [{"response": "[train_id]"} | ({"state": state} if time else {})], **others})
        summary = db.score(path, "text", data=data, protocol="standard").summary
        return summary["inform"], " ".join(summary["notes"])

    assert [scored(time)[0] for time in ("0900", "900", "9 am", "by 9.00", "2300")] == [1, 1, 1, 1, 0]
    with pytest.warns(UserWarning):
        assert "1 predicted times cannot be read, such as 'soon' in t1" in scored("soon")[1]
        assert "1 turns have no `state`" in scored(None)[1]
        assert "1 ids are no test dialogues, and were skipped: gone" in scored("0900", gone=[])[1]
