"""Language models as systems and users, against scripted servers on loopback."""

import itertools
import json
import os
import pickle
import re
import signal
import threading
import time
from functools import cache
from pathlib import Path

import pytest
from conftest import in_a_child, manual

import dialogbench as db
from scripts.endpoints import APPLIES_TO, Raw, RuleAgent, calling, serving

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
        return db.evaluate(model, goals=list(goals), out_dir=out_dir), server.requests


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
    alike = db.evaluate("rule", split="dev", dialogues=10, channel="words").summary["fingerprint"]
    assert (summary["fingerprint"] == alike) == (replies == "words")


@pytest.mark.parametrize("style", APPLIES_TO)
def test_bad_agents_fail_where_they_apply(style):
    goals = [d["goal"] for d in db.evaluate("rule", split="dev", dialogues=30).dialogues]
    goals = [goal for goal in goals if any(APPLIES_TO[style] in parts for parts in goal.values())][:3]
    assert len(goals) == 3 and play(rule(style), goals)[0].summary["success"] == 0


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


# The ways in which servers and models go wrong.


def test_only_what_the_user_set_is_sent():
    assert play(script(OFFER, PHONE))[1][0].keys() == {"model", "messages", "tools"}
    request = play(script(OFFER, PHONE), temperature=0, prompt="Be brief. {default}")[1][0]
    assert request["temperature"] == 0 and request["messages"][0]["content"].startswith("Be brief. You help")


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (calling("search_inn", '{"prices": "expen'), "not a whole JSON object"),
        (calling("search_inn", "[1]"), "not a whole JSON object"),
        (calling("find_inn", {}), "Valid choices: search_diner"),
        (calling("search_inn", {"colour": "red"}), "Valid choices"),
        (calling("search_inn", {"stars": {"min": 3}}), "text or a number"),
        (calling("book_inn", BOOK | {"people": 900}), "Valid choices: 1, 2"),
        (calling("book_inn", {"name": "Willow House"}), "also needs: day"),
        ({"tool_calls": [None]}, "Unknown tool"),
    ],
)
def test_a_bad_call_is_answered_counted_and_kept(message, error):
    result, requests = play(script(message, OFFER, PHONE))
    asked, answered = requests[1]["messages"][-2:]
    assert (
        error in json.loads(answered["content"])["error"] and answered["tool_call_id"] == asked["tool_calls"][0]["id"]
    )
    assert isinstance(json.loads(asked["tool_calls"][0]["function"]["arguments"]), dict)
    kept = result.dialogues[0]["turns"][1]["calls"][0]["arguments"]
    assert kept == (message["tool_calls"][0] or {"function": {"arguments": "{}"}})["function"]["arguments"]
    assert (result.summary["success"], result.summary["bad_calls"]) == (1, 1)


def test_several_calls_each_get_an_answer_and_text_beside_them_is_not_said():
    calls = [*SEARCH["tool_calls"], *SEARCH["tool_calls"], {"function": {"name": "search_sight", "arguments": {}}}]
    message = {"content": "Try The Moon Inn.", "tool_calls": calls, "reasoning_content": "Hm."}
    result, requests = play(script(message, OFFER | {"tool_calls": None}, PHONE))
    asked, *answers = requests[1]["messages"][2:]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert (
        [answer["tool_call_id"] for answer in answers] == ids
        and len(set(ids)) == 3
        and asked["reasoning_content"] == "Hm."
    )
    assert result.summary["success"] == 1 and result.dialogues[0]["turns"][1]["sys_text"] == OFFER["content"]


@pytest.mark.parametrize(
    "choice",
    [
        {"message": SEARCH, "finish_reason": "stop"},
        {"message": {"function_call": SEARCH["tool_calls"][0]["function"]}, "finish_reason": "function_call"},
        {"message": {"content": '<tool_call>{"name": "search_inn", "arguments": {}}</tool_call>'}},
    ],
)
def test_a_call_is_found_whatever_the_finish_reason_and_usage_is_optional(choice):
    summary = play(script(Raw(200, {"choices": [choice]}), OFFER, PHONE), input_price=1, output_price=1)[0].summary
    assert (summary["success"], summary["tool_calls"], summary["prompt_tokens"], summary["cost"]) == (1, 1, None, None)


def test_empty_replies_and_endless_calls_count_against_the_agent():
    filtered = Raw(200, {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]})
    summary = play(script(filtered, {}, {"content": "<think>Try Willow House."}))[0].summary
    assert (summary["success"], summary["empty_replies"], summary["transport_errors"]) == (0, 1, 0)
    assert "called no tool" in summary["notes"][0]
    result, requests = play(script(*[SEARCH] * 3, OFFER, PHONE), max_calls=3)
    assert result.dialogues[0]["turns"][1]["sys"] == [] and requests[3]["messages"][-1]["role"] == "user"


@pytest.mark.parametrize(
    "answer",
    [
        failing(400, {"code": "context_length_exceeded"}),
        failing(400, {"type": "exceed_context_size_error"}),
        failing(400, {"message": "This model's maximum context length is 512 tokens."}),
        failing(500, {"message": "prompt is too long"}),
        Raw(413, "<html>Too large</html>"),
    ],
)
def test_overflow_fails_the_dialogue_and_ends_its_requests(answer):
    result, requests = play(script(OFFER, answer), out_dir="out")
    assert result.summary["failures"]["context overflow"] == 1 and len(requests) == 2
    assert db.score("out").dialogues[0]["failure"] == result.dialogues[0]["failure"]


def test_passing_failures_are_tried_again_and_counted():
    passing = [failing(status, {"message": "later"}) for status in (408, 409, 429, 503)]
    summary = play(script(*passing, OFFER, PHONE))[0].summary
    assert (summary["success"], summary["requests"], summary["retries"]) == (1, 2, 4)


def test_retry_after_is_obeyed(monkeypatch):
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) if seconds > 1 else sleep(seconds))
    assert play(script(Raw(429, {}, {"Retry-After": "7"}), OFFER, PHONE))[0].summary["success"] == 1
    assert len(waits) == 1 and 6 < waits[0] <= 8


@pytest.mark.parametrize(
    "answer",
    [
        failing(429, {"code": "insufficient_quota"}),
        failing(400, {"code": "unsupported_value", "param": "temperature"}),
        failing(401, {"message": "Wrong key: sk-secret"}),
        failing(404, {"message": "no such model"}),
    ],
)
def test_a_lasting_failure_stops_everything_at_once_and_the_key_is_never_kept(answer, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serving(script(OFFER, PHONE, answer)) as server, pytest.raises(db.DialogbenchError) as caught:
        db.evaluate(model := db.LLM("m", server.url, parallel=1), goals=[GOAL] * 50, out_dir="out")
    assert f"answered {answer.status}" in str(caught.value) and len(caught.value.dialogues) == 1
    assert len(server.requests) <= 4 and server.keys == {"Bearer sk-secret"}
    kept = [
        str(caught.getrepr(chain=True, style="native")).encode(),
        pickle.dumps(model),
        *map(Path.read_bytes, Path("out").iterdir()),
    ]
    assert not any(b"sk-secret" in content for content in kept)


@pytest.mark.parametrize("broken", [[failing(500, {})] * 2, [Raw(200, "<html>")], [Raw(200, {"choices": []})]])
def test_a_transport_error_is_counted_apart_and_redone_on_a_repeat(broken):
    with pytest.warns(UserWarning, match=r"1 dialogues \(0\) are not scored"):
        first, _ = play(script(OFFER, *broken, OFFER, PHONE), [GOAL] * 2, "out", retries=1)
    assert (first.summary["success"], first.summary["dialogues"], first.summary["transport_errors"]) == (1, 1, 1)
    second, requests = play(script(PHONE), [GOAL] * 2, "out")
    assert len(requests) == 1 and (second.summary["success"], second.summary["dialogues"]) == (1, 2)
    assert first.summary["fingerprint"] != second.summary["fingerprint"]


def test_a_server_that_is_down_or_slow_is_a_clear_error():
    with serving(script()) as server:
        pass
    with pytest.raises(db.DialogbenchError, match="could not be reached"):
        db.evaluate(db.LLM("m", server.url, retries=0))
    with serving(script(), latency=0.3) as server, pytest.raises(db.DialogbenchError, match="timed out"):
        db.evaluate(db.LLM("m", server.url, retries=0, timeout=0.05), dialogues=2)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["some-model"], {}, "base_url="),
        (["m", "127.0.0.1:8080"], {}, "whole address"),
        (["m", "http://127.0.0.1:1"], {"api_key": "x"}, "OPENAI_API_KEY"),
        (["m", "http://127.0.0.1:1"], {"max_cost": 1}, "input_price"),
        (["m", "http://127.0.0.1:1"], {"replies": "word"}, "Did you mean 'words'"),
        (["m", "http://127.0.0.1:1"], {"stream": True}, "Leave stream out"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(arguments, settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.LLM(*arguments, **settings)


# Running it.


def test_cost_is_counted_and_a_cap_holds_across_attempts():
    def answer(request):
        message = OFFER if len(request["messages"]) == 2 else PHONE
        return Raw(200, {"choices": [{"message": message}], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}})

    prices = {"input_price": 2, "output_price": 100}
    for _ in range(2):
        with pytest.raises(db.DialogbenchError, match="max_cost of 0.008.*1 finished dialogues are in out"):
            play(answer, [GOAL] * 4, "out", max_cost=0.008, **prices)
    result, requests = play(answer, [GOAL] * 4, "out", **prices)
    assert len(requests) == 8 - 3 and result.summary["cost"] == pytest.approx(8 * 0.003)
    with pytest.raises(db.DialogbenchError, match="does not count tokens"):
        play(lambda _: Raw(200, {"choices": [{"message": OFFER}]}), token_budget=100)
    with pytest.raises(db.DialogbenchError, match="another evaluation: system was"):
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
        summary = db.evaluate(db.LLM("m", server.url, parallel=1), goals=[GOAL] * 2, tries=2).summary
    assert (summary["dialogues"], summary["pass^1"], summary["pass^2"]) == (4, 0.75, 0.5)


def test_a_model_goes_into_compare_crossplay_and_a_responder(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    with serving(rule()) as server:
        model = db.LLM("mine", server.url)
        db.evaluate(model, dialogues=3, out_dir="saved")
        rows = db.compare({"model": "saved", "rule": {"agent": "rule", "channel": "words", "dialogues": 3}}).rows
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
            (dialogue,) = db.evaluate("rule", goals=[GOAL], wording=db.LLM("m", server.url)).dialogues
        assert dialogue["success"] and dialogue["wording"].startswith("own:m#")
        return dialogue["turns"][0]["usr_text"]

    assert spoken(lambda text: f"Well, {text}").startswith("Well, ")
    assert "expensive" in spoken(lambda text: text.replace("expensive", "cheap"))


# Training.


@pytest.mark.parametrize("replies", ["words", "acts"])
def test_exported_chats_replay_as_they_are_written(replies):
    played = db.evaluate("rule", split="train", dialogues=12, channel="words")
    assert db.export_chats(played, "chats.jsonl", replies=replies, failures=True) == 12
    episodes = db.episodes(replies=replies)
    for number, line in enumerate(Path("chats.jsonl").read_text().splitlines()):
        chat, episode = json.loads(line), episodes[number]
        for message in (message for message in chat["messages"] if message["role"] == "assistant"):
            episode.step(message)
        assert episode.messages[:-1] == chat["messages"] and episode.tools == chat["tools"]
        assert episode.reward == played.dialogues[number]["success"]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """SmolLM2's tokenizer, on a network of almost no size."""
    from transformers import LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("tiny"), db.chat_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_local_model_plays_and_can_overflow(tiny_model):
    summary = db.evaluate(db.LLM(tiny_model, max_tokens=2), goals=[GOAL], user="impatient").summary
    assert summary["success"] == 0 < summary["completion_tokens"] <= 2 * summary["requests"]
    long = db.LLM(tiny_model, prompt="word " * 3000)
    assert db.evaluate(long, goals=[GOAL]).summary["failures"]["context overflow"] == 1


def test_the_manuals_fine_tuning_and_grpo_take_a_step_in_which_a_tool_is_called(tiny_model, bike_shop, monkeypatch):
    import torch
    from transformers import LlamaForCausalLM

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tuning, reinforcing = (code.replace("my_shop", str(bike_shop)) for code in manual("agents.md")[-2:])
    quick = '"out", max_steps=1, use_cpu=True, bf16=False, save_strategy="no", logging_steps=1, report_to="none",'
    names = {}
    tuning = tuning.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model).replace(
        'Config("tuned",', f"Config({quick}"
    )
    exec(re.sub(r"dialogues=\d+", "dialogues=2", tuning), names)
    assert 0 < len(names["chats"]) <= 2
    assert names["trainer"].state.log_history[0]["grad_norm"] > 0

    def generate(self, input_ids, **_):  # a network this small would never call a tool by itself
        tokenizer = names["trainer"].processing_class
        call = '<tool_call>\n{"name": "say", "arguments": {"text": "Try Möwe 3."}}\n</tool_call>'
        text = ("Bye." if "<tool_response>" in tokenizer.decode(input_ids[0]) else call) + tokenizer.eos_token
        return torch.cat([input_ids, torch.tensor([tokenizer.encode(text)] * len(input_ids))], 1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    exec(
        reinforcing.replace(
            'Config("reinforced",', f"Config({quick} per_device_train_batch_size=2, num_generations=2,"
        ),
        names,
    )
    assert names["trainer"].state.log_history[0]["tools/call_frequency"] == 1
    assert all(
        each.episode.transcript["turns"][1]["sys_text"] == "Try Möwe 3." for each in names["trainer"].environments
    )
