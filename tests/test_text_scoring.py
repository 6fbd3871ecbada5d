"""The text task's corpus and scorers, against MultiWOZ and the published predictions."""

import gzip
import json

import pytest
from conftest import shared

import dialogbench as db
from dialogbench.text.data.spans import placeholders
from dialogbench.text.task.corpora import load_corpus

PUBLISHED = {"ubar": (83.4, 70.3), "pptod": (83.1, 72.7), "galaxy-e2e": (85.4, 75.7)}


def predictions(name):
    return shared(f"data/multiwoz_evaluation/predictions/{name}.json.gz")


def test_multiwoz_scores_as_published(multiwoz, tmp_path):
    """One test, so that one worker reads the corpus."""
    settings = {"task": "text", "data": multiwoz, "protocol": "standard"}
    with pytest.warns(UserWarning, match="short of turns.*pmul3688"), pytest.warns(match="times cannot be read"):
        scored = {name: db.score(predictions(name), **settings).summary for name in PUBLISHED}
    for name, (inform, success) in PUBLISHED.items():
        assert scored[name]["inform"] == pytest.approx(inform / 100, abs=0.015)
        assert scored[name]["success"] == pytest.approx(success / 100, abs=0.015)
        assert scored[name]["dialogues"] == 1000 and scored[name]["short_dialogues"] == ["pmul3688"] * (name == "pptod")
    assert 15 < scored["ubar"]["bleu"] < scored["galaxy-e2e"]["bleu"] < 21

    corpus = load_corpus(str(multiwoz))
    booked = json.loads(gzip.decompress(shared("data/multiwoz_evaluation/booked_domains.json.gz").read_bytes()))
    ours = {d.id: [set(turn.booked) for turn in d.log] for d in corpus.dialogues("test")}
    assert ours == {name: list(map(set, booked[name])) for name in ours} and sum(map(len, ours.values())) == 7372

    told = [turn for d in corpus.dialogues("test") for turn in d.log if any(a[2] == "phone" for a in turn.sys_act)]
    assert sum("phone" in placeholders(turn.sys) for turn in told) > 0.98 * len(told) > 500
    silent = db.evaluate("silent", "text", data=multiwoz, protocol="legacy").summary
    assert (silent["inform"], silent["success"]) == (0.221, 0.025)  # as another implementation of these rules gives


@pytest.fixture(scope="module")
def human():
    return db.evaluate("human", "text", split="dev")


def as_predictions(human, spell=str):
    return {
        d["dialog_id"].upper() + ".json": [{"response": spell(e["sys"]), "state": e["belief_states"]} for e in d["log"]]
        for d in human.dialogues
    }


def saved(tmp_path, content):
    (path := tmp_path / "file.json").write_text(json.dumps(content))
    return path


def test_placeholders_may_be_spelt_in_any_way(human, tmp_path):
    for spell in (str, str.upper, lambda text: text.replace("value_", "").replace("[reference]", "[ref]")):
        summary = db.score(saved(tmp_path, as_predictions(human, spell)), "text", protocol="standard").summary
        assert summary["success"] == human.summary["standard_success"] > 0.5 and summary["bleu"] == pytest.approx(100)
    untold = as_predictions(human, lambda text: text.replace("[value_phone]", "no"))
    assert db.score(saved(tmp_path, untold), "text", protocol="standard").summary["success"] < summary["success"] - 0.1


def test_results_score_again_in_either_format(human, tmp_path):
    human.save(tmp_path / "out")
    keyed = [
        {"x.json": {"goal": d["goal"]}, "log": d["log"], "terminate_reason": "Goal state is empty"}
        for d in human.dialogues
    ]
    for path, reason in ((tmp_path / "out", "corpus_end"), (saved(tmp_path, keyed), "goal_done")):
        again = db.score(path, "text")
        assert [d["success"] for d in again.dialogues] == [d["success"] for d in human.dialogues]
        assert again.summary["terminate_reasons"][reason] == len(keyed)


def test_missing_dialogues_are_told(human, tmp_path):
    with pytest.warns(UserWarning, match="199 dev dialogues, such as dev1, are missing"):
        db.score(saved(tmp_path, dict(list(as_predictions(human).items())[:1])), "text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "holds no dialogue"),
        ({"sng0073": []}, "such as sng0073, are not in the corpus"),
        ({"dev0": [{"state": {}}]}, "dialogue dev0: turn 0: it needs `response`"),
        ({"dev0": [{"response": "", "state": {"inn": []}}]}, "inn must map slots"),
        ({"dev0": [{"response": ""}] * 99}, "at most"),
        ([{"log": []}], "needs `goal`"),
        ([{"log": [], "goal": {"inns": {"info": {}}}}], "Did you mean 'inn'"),
    ],
)
def test_bad_files_are_refused_by_place(tmp_path, content, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.score(saved(tmp_path, content), "text")


def test_the_cap_of_grounded_stops_the_dump_and_spares_people(multiwoz):
    dump, human = (db.evaluate(name, "text", data=multiwoz, dialogues=300).summary for name in ("dump", "human"))
    assert dump["protocol"] == "grounded" and dump["success"] < 0.2 < 0.7 < dump["strict_success"]
    assert human["success"] >= 0.97 * human["strict_success"] > 0.5
