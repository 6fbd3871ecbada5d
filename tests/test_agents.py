"""Language models as systems and users, against scripted servers on loopback."""

import itertools
import json
import os
import signal
import threading
from functools import cache
from pathlib import Path

import pytest
from conftest import in_a_child

import dialogbench as db
from dialogbench.runs.user_code import code_hash
from scripts.endpoints import Raw, RuleAgent, calling, serving

GOAL = {"inn": {"info": {"prices": "expensive"}, "reqt": ["phone"]}}
BOOKING = {"inn": {"info": {"prices": "expensive"}, "book": {"day": "friday", "nights": "2", "people": "1"}}}
SEARCH = calling("search_inn", {"prices": "expensive"})
OFFER, PHONE = {"content": "Try Willow House."}, {"content": "The phone number is 01632 960120."}
BOOK = {"name": "willow house", "day": "Friday", "nights": 2, "people": "one"}
rule = cache(RuleAgent)


def script(*answers):
    """These answers in turn, and then silence."""
    answers = iter(answers)
    return lambda request: next(answers, {"content": ""})


def play(answer, goals=(GOAL,), out_dir=None, **settings):
    with serving(answer) as server:
        model = db.LLM("m", server.url, **{"parallel": 1} | settings)
        return db.evaluate(model, goals=list(goals), user="standard", out_dir=out_dir), server.requests


def failing(status, error, **headers):
    return Raw(
        status, {"error": error}, {"retry-after-ms": "1"} | {name.replace("_", "-"): v for name, v in headers.items()}
    )


# What the scores mean.


@pytest.mark.parametrize(("style", "replies"), [("held out", "words"), ("markdown", "words"), ("held out", "acts")])
def test_the_rule_system_behind_a_server_succeeds(style, replies):
    with serving(rule(style)) as server:
        summary = db.evaluate(db.LLM("m", server.url, replies=replies), split="dev", dialogues=10).summary
    assert summary["success"] >= 0.9 and summary["bad_calls"] == 0 < summary["tool_calls"]
    alike = db.evaluate("rule", split="dev", dialogues=10, protocol="served").summary["fingerprint"]
    assert (summary["fingerprint"] == alike) == (replies == "words")


def test_only_the_tool_books_and_the_transcript_shows_it():
    def booking(request):
        last = request["messages"][-1]
        if last["role"] == "tool":
            return {"content": f"Booked! Your reference is **{json.loads(last['content'])['reference']}**."}
        return OFFER if len(request["messages"]) == 2 else calling("book_inn", BOOK)

    result, requests = play(booking, [BOOKING], "out")
    (call,) = result.dialogues[0]["turns"][-1]["calls"]
    assert result.summary["success"] == 1 and json.loads(call["arguments"]) == BOOK
    assert (
        db.score("out").summary["success"] == 1
        and db.score("out").summary["fingerprint"] == result.summary["fingerprint"]
    )
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in requests[0]["tools"]}
    assert tools["book_inn"]["required"] == ["name", "day", "nights", "people"] and "book_sight" not in tools
    invented = play(script(OFFER, {"content": "Booked! Your reference is 7XK2M9QP."}), [BOOKING])[0].dialogues[0]
    assert invented["failure"]["cause"] == "false statement" and "7XK2M9QP" in invented["failure"]["text"]


def test_rows_that_share_a_name_are_told_apart(bike_shop):
    table = bike_shop / "bikes.csv"
    table.write_text(table.read_text(encoding="utf-8").replace("Möwe 1,", "Möwe 0,"), encoding="utf-8")
    episode, wish = db.episodes("custom", data=bike_shop)[0], {"model": "Möwe 0", "day": "friday", "hours": 1}

    def result(name, arguments):
        return json.loads(episode.step(calling(name, arguments))[0]["content"])

    assert (
        "row_id" in result("book_bike", wish)["error"]
        and "row_id" in result("book_bike", wish | {"row_id": 5})["error"]
    )
    assert [row["row_id"] for row in result("search_bike", {"model": "möwe 0"})["rows"]] == [0, 1]
    assert "reference" in result("book_bike", wish | {"row_id": 1})
    episode.step("Done.")
    assert episode.transcript["bookings"][0]["row"]["kind"] == "cargo"


# Running it.


def test_cost_is_counted_and_a_cap_holds_across_attempts():
    def answer(request):
        message = OFFER if len(request["messages"]) == 2 else PHONE
        return Raw(200, {"choices": [{"message": message}], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}})

    prices = {"input_price": 2, "output_price": 100}
    for _ in range(2):
        with pytest.raises(db.DialogbenchError, match="max_cost of 0.008.*1 finished dialogues are in .*out"):
            play(answer, [GOAL] * 4, "out", max_cost=0.008, **prices)
    result, requests = play(answer, [GOAL] * 4, "out", **prices)
    assert len(requests) == 8 - 3 and result.summary["cost"] == pytest.approx(8 * 0.003)
    with pytest.raises(db.DialogbenchError, match="does not count tokens"):
        play(lambda _: Raw(200, {"choices": [{"message": OFFER}]}), token_budget=100)
    with pytest.raises(db.DialogbenchError, match="another evaluation: temperature was None, and is now 1"):
        play(answer, [GOAL] * 4, "out", temperature=1)


def evaluate_into(url, folder, parallel):
    return db.evaluate(db.LLM("m", url, parallel=parallel), split="dev", dialogues=6, out_dir=folder)


def test_a_killed_evaluation_goes_on_to_the_same_transcripts_and_sends_nothing_twice():
    answered, killing = itertools.count(1), threading.Event()
    with serving(rule()) as server:
        evaluate_into(server.url, "whole", 1)
        needed, server.requests = len(server.requests), []
        server.answer = lambda request: (next(answered) % (needed // 4) or killing.set(), rule()(request))[1]
        for _ in range(3):
            killing.clear()
            child = in_a_child(evaluate_into, server.url, "cut", 2)
            assert killing.wait(120)
            os.kill(child.pid, signal.SIGKILL)
            child.join()
        for name in ("requests.jsonl", "transcripts.jsonl"):
            with Path("cut", name).open("a") as file:
                file.write('{"torn": ')
        evaluate_into(server.url, "cut", 6)
        sent = len(server.requests)
        evaluate_into(server.url, "cut", 6)
    assert Path("cut/transcripts.jsonl").read_text() == Path("whole/transcripts.jsonl").read_text()
    assert len(server.requests) == sent <= needed + 3 * 2  # only what was on its way at a kill is sent again


def test_dialogues_run_together_up_to_the_limit():
    together, inside, most = threading.Barrier(4, timeout=60), [], []

    def answer(request):
        inside.append(1)
        most.append(len(inside))
        together.wait()
        inside.pop()
        return OFFER if len(request["messages"]) == 2 else PHONE

    assert play(answer, [GOAL] * 8, parallel=4)[0].summary["success"] == 1 and max(most) == 4


def test_tries_are_sampled_apart_and_give_pass_k():
    with serving(script(OFFER, PHONE, OFFER, PHONE, OFFER, PHONE)) as server:
        summary = db.evaluate(db.LLM("m", server.url, parallel=1), goals=[GOAL] * 2, user="standard", tries=2).summary
    assert (summary["dialogues"], summary["pass^1"], summary["pass^2"]) == (4, 0.75, 0.5)


def test_a_model_goes_into_compare_crossplay_and_a_responder(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    with serving(rule()) as server:
        model = db.LLM("mine", server.url)
        db.evaluate(model, dialogues=3, out_dir="saved")
        rows = db.compare({"model": "saved", "rule": {"agent": "rule", "protocol": "served", "dialogues": 3}}).rows
        assert [row["arm"] for row in rows] == ["model", "rule"]
        assert db.crossplay([model], ["terse"], tries=1, dialogues=2).rows[0]["system"] == "mine"
    with serving(script(SEARCH, OFFER)) as server:
        assert db.responder(db.LLM("m", server.url)).chat("An expensive inn, please.") == OFFER["content"]


# A model as the user.


def test_a_model_plays_the_user_from_its_goal_and_its_faults_are_counted_apart():
    said = [
        "An expensive inn, please. Pick any.",
        "Which one do you recommend?",
        "How do I ring them?",
        "Thanks! [DONE]",
    ]
    for words, success, faults in ((said, 1, 0), (["A cheap inn, please.", *said[1:]], 0, 1)):
        with serving(script(*({"content": text} for text in words))) as server:
            summary = db.evaluate("rule", goals=[GOAL], user=db.LLM("m", server.url)).summary
        assert (summary["success"], summary["user_faults"], summary["user_requests"]) == (success, faults, 4)
    assert (
        '"price range": "expensive"' in server.requests[0]["messages"][0]["content"]
        and "tools" not in server.requests[0]
    )


def test_a_rewording_is_kept_only_if_every_value_survives():
    def spoken(reword):
        with serving(lambda request: {"content": reword(request["messages"][-1]["content"])}) as server:
            (dialogue,) = db.evaluate("rule", goals=[GOAL], user="standard", wording=db.LLM("m", server.url)).dialogues
        assert dialogue["success"] and dialogue["wording"].startswith("own:m#")
        return dialogue["turns"][0]["usr_text"]

    assert spoken(lambda text: f"Well, {text}").startswith("Well, ")
    assert "expensive" in spoken(lambda text: text.replace("expensive", "cheap"))


# Functions and classes as agents.


def by_messages(messages, tools):
    if len(messages) == 2:
        return SEARCH
    return OFFER if messages[-1]["role"] == "tool" else PHONE["content"]


async def with_its_own_loop(messages, tools):
    assert "search_inn" in [schema["function"]["name"] for schema in tools.schemas]
    if len(messages) == 2:
        tools.call("search_inn", {"prices": "expensive"})
    messages.append({"role": "assistant", **(OFFER if len(messages) == 2 else PHONE)})
    assert [message["role"] for message in messages[1:]] == ["user", "assistant"] * (len(messages) // 2)
    return messages[-1]["content"]


@pytest.mark.parametrize("function", [by_messages, with_its_own_loop])
def test_a_function_of_messages_and_tools_plays_as_a_model_does(function):
    (expected,) = play(script(SEARCH, OFFER, PHONE))[0].dialogues
    assert db.evaluate(function, goals=[GOAL], user="standard").dialogues == [expected] and expected["success"]


def test_a_function_that_returns_no_reply_is_named():
    with pytest.raises(db.DialogbenchError, match="dialogue 0, turn 1: Expected the reply as text"):
        db.evaluate(lambda messages, tools: None, goals=[GOAL], user="standard")


class Noting:
    """It notes each dialogue that it begins, and dies in the one that a file names."""

    def __init__(self, tools):
        self.replies = iter([OFFER["content"], PHONE["content"]])
        with Path("begun").open("a") as file:
            file.write("x")
        if Path("fatal").exists() and Path("begun").stat().st_size == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    def chat(self, text):
        return next(self.replies)


def test_a_killed_class_plays_no_finished_dialogue_again():
    Path("fatal").touch()
    in_a_child(db.evaluate, Noting, goals=[GOAL] * 6, user="standard", out_dir="out").join()
    Path("fatal").unlink()
    assert len(Path("out/transcripts.jsonl").read_text().splitlines()) == 3
    assert db.evaluate(Noting, goals=[GOAL] * 6, user="standard", out_dir="out").summary["success"] == 1
    assert Path("begun").stat().st_size == 4 + 3


def test_a_plain_class_runs_in_threads_only_if_asked():
    threads, together = set(), threading.Barrier(4, timeout=60)

    def waiting(wait):
        def agent(messages, tools):
            threads.add(threading.current_thread())
            wait()
            return (OFFER if len(messages) == 2 else PHONE)["content"]

        return agent

    alone = db.evaluate(waiting(int), goals=[GOAL] * 4, user="standard")
    assert threads == {threading.current_thread()}
    assert (
        db.evaluate(waiting(together.wait), goals=[GOAL] * 4, user="standard", parallel=4).dialogues == alone.dialogues
    )


def test_more_dialogues_with_tries_pay_only_for_the_new_ones():
    def sent(goals, folder):
        with serving(lambda request: OFFER if len(request["messages"]) == 2 else PHONE) as server:
            result = db.evaluate(
                db.LLM("m", server.url), goals=[GOAL] * goals, user="standard", tries=2, out_dir=folder
            )
        return len(server.requests), result.dialogues

    (first, _), (more, extended), (whole, at_once) = sent(2, "out"), sent(3, "out"), sent(3, None)
    assert first + more == whole and extended == at_once
    assert [(each.get("try", 0), each["id"]) for each in extended] == list(itertools.product(range(2), range(3)))


@pytest.mark.parametrize("name", ["requests.jsonl", "transcripts.jsonl"])
def test_a_damaged_line_of_the_journal_is_named(name):
    with pytest.raises(db.DialogbenchError, match="answered 401"):
        play(script(OFFER, PHONE, failing(401, {})), [GOAL] * 2, "out")
    Path("out", name).write_text("{}\n" + Path("out", name).read_text())
    with pytest.raises(db.DialogbenchError, match=f"{name}, line 1 is damaged"):
        play(script(OFFER, PHONE), [GOAL] * 2, "out")


@pytest.mark.parametrize(
    "call",
    [
        lambda model: db.benchmark(model, "small", progress=False),
        lambda model: db.crossplay([model], ["standard", "terse", "reticent"], dialogues=2, tries=1),
        lambda model: db.compare({"a": model, "b": {"agent": model, "noise": 0.1}}, test_on={"dialogues": 2}),
    ],
)
def test_a_cap_holds_for_the_whole_call(call):
    def answer(request):
        usage = {"prompt_tokens": 1000 * (len(request["messages"]) == 2), "completion_tokens": 0}
        return Raw(200, {"choices": [{"message": {"content": "Sorry."}}], "usage": usage})

    with serving(answer) as server, pytest.raises(db.DialogbenchError, match="token_budget"):
        call(db.LLM("m", server.url, token_budget=3000, parallel=1))
    assert sum(len(request["messages"]) == 2 for request in server.requests) == 3


@pytest.mark.parametrize("task", ["town", "ferries"])
def test_a_result_records_what_was_played_and_no_secret(task):
    secrets = {"extra_headers": {"X-Own": "hush"}, "extra_body": {"source": {"login": "hush", "top_n": 3}}}
    with serving(script()) as server:
        brief, rude = (db.LLM("m", server.url, prompt=text, top_p=0.5, **secrets) for text in ("Be brief.", "Be rude."))
        summary = db.evaluate(brief, task, dialogues=1, out_dir="out").summary
        with pytest.raises(db.DialogbenchError, match="prompt was 'Be brief.', and is now 'Be rude.'"):
            db.evaluate(rude, task, dialogues=1, out_dir="out")
    setup = json.loads(Path("out/setup.json").read_text())
    assert summary["system"] == brief.label != rude.label and code_hash(lambda: brief) != code_hash(lambda: rude)
    assert setup["model"] == summary["model"] and summary["model"]["top_p"] == 0.5
    assert task == "ferries" or (setup["settings"]["protocol"], setup["settings"]["channel"]) == ("served", "words")
    assert not any("hush" in path.read_text() for path in Path("out").iterdir())
    assert "\n1 agent: \n1 user:  " in db.as_text(db.score("out").dialogues[0])


def test_a_services_policy_reaches_the_model_once_whatever_the_prompt():
    policy = db.make("ferries").policy.strip()
    for prompt in ("Be brief.", "{default} Be brief.", f"Be brief. {policy}"):
        given = db.episodes("ferries", prompt=prompt)[0].messages[0]["content"]
        assert given.count(policy) == 1 and "Be brief." in given


def test_a_failure_under_noise_names_the_noise():
    failures = [each["failure"] for each in db.evaluate("rule", protocol="served", noise=0.6, dialogues=10).dialogues]
    texts = [failure["text"] for failure in failures if failure and "misreading" in failure]
    assert texts and all("garbled, under noise" in text for text in texts)


def test_a_models_identity_covers_its_server_but_no_secret():
    def label(url="https://one.example.org/v1", **options):
        return db.LLM("m", url, **options).label

    others = [{"url": "https://two.example.org/v1"}, {"url": "https://one.example.org/b/v1"}, {"prompt": "Be brief."}]
    others += [{"extra_body": {"top_k": 1}}, {"extra_headers": {"X-Model": "b"}}, {"extra_query": {"version": "2"}}]
    assert len({label(), *(label(**other) for other in others)}) == 1 + len(others)
    assert label(extra_headers={"api-key": "one"}, parallel=1) == label(extra_headers={"api-key": "two"})
