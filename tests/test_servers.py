"""What real model servers do, replayed on a scripted server on loopback."""

import json
import pickle
import threading
import time
from pathlib import Path

import pytest
from test_agents import BOOK, GOAL, OFFER, PHONE, SEARCH, failing, play, script

import dialogbench as db
from scripts.endpoints import Raw, calling, serving


def answered(message, finish="stop", usage=None, **choice):
    return Raw(200, {"choices": [{"message": message, "finish_reason": finish, **choice}], "usage": usage}, SOON)


def counted(message, tokens):
    return answered(message, usage={"prompt_tokens": tokens, "completion_tokens": 5})


SOON = {"retry-after-ms": "1"}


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
    assert "called no tool" in " ".join(summary["notes"])
    result, requests = play(script(*[SEARCH] * 3, OFFER, PHONE), max_calls=2)
    assert result.dialogues[0]["turns"][1]["sys_text"] == "" and requests[3]["messages"][-1]["role"] == "user"
    assert len(result.dialogues[0]["turns"][1]["calls"]) == 2 and "past max_calls" in result.summary["notes"][-1]
    assert play(script(SEARCH, OFFER, PHONE), max_calls=1)[0].summary["success"] == 1
    stalled = play(script(*[SEARCH] * 2, *[{"content": "Hm."}] * 9), max_calls=1)[0].dialogues[0]
    assert "misread" not in stalled["failure"]["text"]


def test_a_note_says_when_most_calls_are_invalid():
    notes = play(script(calling("find_inn", {}), OFFER, PHONE))[0].summary["notes"]
    assert "1 of 1 tool calls were invalid" in notes[-1] and "find_inn" in notes[-1]


def test_a_servers_own_parameters_are_not_taken_for_slips():
    names = """top_p top_k min_p seed stop user n max_tokens max_completion_tokens max_output_tokens max_tool_calls
    logit_bias logprobs prompt_logprobs cache_prompt parallel_tool_calls service_tier metadata models thinking_budget"""
    assert set(names.split()) < db.LLM("m", "http://127.0.0.1:1", **dict.fromkeys(names.split(), 1)).record.keys()
    assert db.LLM("m", "http://127.0.0.1:1", extra_body={"promt": 1}).record["promt"] == 1


@pytest.mark.parametrize(
    "answer",
    [
        failing(400, {"code": "context_length_exceeded"}),
        failing(400, {"type": "exceed_context_size_error"}),
        failing(400, {"message": "This model's maximum context length is 512 tokens."}),
        failing(500, {"message": "prompt is too long"}),
        failing(400, {"message": "The input token count exceeds the maximum number of tokens allowed."}),
        failing(400, {"message": "The decoder prompt is longer than the maximum model length of 512."}),
        failing(400, {"message": "The input is longer than the context length."}),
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
        db.evaluate(
            model := db.LLM("m", server.url, parallel=1, key_variable="OPENAI_API_KEY"),
            goals=[GOAL] * 50,
            user="standard",
            out_dir="out",
        )
    assert f"answered {answer.status}" in str(caught.value) and len(caught.value.dialogues) == 1
    assert len(server.requests) <= 4 and server.headers[0]["Authorization"] == "Bearer sk-secret"
    kept = [
        str(caught.getrepr(chain=True, style="native")).encode(),
        pickle.dumps(model),
        *map(Path.read_bytes, Path("out").iterdir()),
    ]
    assert not any(b"sk-secret" in content for content in kept)


@pytest.mark.parametrize("broken", [[failing(500, {})] * 2, [Raw(200, "<html>", SOON)] * 2, [failing(400, {})]])
def test_a_transport_error_is_counted_apart_and_redone_on_a_repeat(broken):
    with pytest.warns(UserWarning, match=r"1 dialogues \(0\) are not scored"):
        first, _ = play(script(OFFER, *broken, OFFER, PHONE), [GOAL] * 2, "out", retries=1)
    shown = [first.summary[name] for name in ("success", "partial_success", "dialogues", "transport_errors")]
    assert shown == [None, 1, 1, 1] and "not scored" in db.show(first)._repr_html_()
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
        (["m", "http://127.0.0.1:1"], {"api_key": "x"}, "key_variable"),
        (["m", "http://127.0.0.1:1"], {"max_cost": 1}, "input_price"),
        (["m", "http://127.0.0.1:1"], {"replies": "word"}, "Did you mean 'words'"),
        (["m", "http://127.0.0.1:1"], {"promt": "Hello"}, "Did you mean 'prompt'.*extra_body"),
        (["m", "http://127.0.0.1:1"], {"noise": 0.3}, "belongs to the evaluation"),
        (["m", "http://127.0.0.1:1"], {"prompt": __file__}, "name of a file"),
        (["m", "http://127.0.0.1:1"], {"stream": True}, "Leave stream out"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(arguments, settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.LLM(*arguments, **settings)


# Keys.


def test_no_variable_of_openais_goes_to_another_server_unless_it_is_named(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private-value")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Own: private-value")
    with serving(lambda _: failing(401, {})) as server:
        with pytest.raises(db.DialogbenchError, match="No key was sent.*key_variable"):
            db.evaluate(db.LLM("m", server.url), goals=[GOAL], user="standard")
        with pytest.raises(db.DialogbenchError, match="answered 401"):
            db.evaluate(db.LLM("m", server.url, key_variable="OPENAI_API_KEY"), goals=[GOAL], user="standard")
    unasked, asked = ([name for name, value in sent.items() if "private" in value] for sent in server.headers)
    assert (unasked, asked) == ([], ["Authorization"])


@pytest.mark.parametrize("ending", ["/chat/completions?api-version=1", "/?api-version=1"])
def test_an_address_keeps_its_query_and_extras_go_where_they_belong(ending):
    extras = {"extra_body": {"top_k": 5}, "extra_headers": {"api-key": "k"}, "extra_query": {"team": "a"}}
    with serving(script(OFFER, PHONE)) as server:
        assert (
            db.evaluate(db.LLM("m", server.url + ending, **extras), goals=[GOAL], user="standard").summary["success"]
            == 1
        )
    assert server.paths == {"/v1/chat/completions?api-version=1&team=a"} and server.headers[0]["api-key"] == "k"
    assert server.requests[0].keys() == {"model", "messages", "tools", "top_k"}


# Messages go back as they came.


@pytest.mark.parametrize(
    "message",
    [
        SEARCH | {"reasoning": "I will search.", "a_field_of_next_year": [1]},
        SEARCH | {"reasoning_content": ""},
        SEARCH | {"content": "<think>I will search.</think>"},
        SEARCH | {"tool_calls": [SEARCH["tool_calls"][0] | {"extra_content": {"signature": "c2ln"}}]},
    ],
)
def test_a_message_goes_back_as_it_came(message):
    assert play(script(message, OFFER, PHONE))[1][-1]["messages"][2] == message


@pytest.mark.parametrize("thought", ["Try The Moon Inn?\n</think>\n\n", "[THINK]Try The Moon Inn?[/THINK]"])
def test_a_thought_is_not_said(thought):
    (dialogue,) = play(script({"content": thought + OFFER["content"]}, PHONE))[0].dialogues
    assert dialogue["success"] and dialogue["turns"][1]["sys_text"] == OFFER["content"]


@pytest.mark.parametrize("replies", ["words", "acts"])
def test_no_history_has_an_empty_message_or_a_user_straight_after_a_tool(replies):
    answers = {}, {"content": " "}, SEARCH, calling("reply", {"acts": []}), calling("no such tool", "{")
    messages = play(script(*answers), replies=replies, max_calls=1)[1][-1]["messages"]
    assert all(message.get("tool_calls") or message["content"].strip() for message in messages)
    assert ("tool", "user") not in [(a["role"], b["role"]) for a, b in zip(messages, messages[1:], strict=False)]
    assert "no such tool" not in [call["function"]["name"] for each in messages for call in each.get("tool_calls", ())]


def test_a_call_in_the_text_is_run_or_else_noted():
    xml = "<tool_call>\n<function=search_inn>\n<parameter=prices>\nexpensive\n</parameter>\n</function>\n</tool_call>"
    summary = play(script({"content": xml}, OFFER, PHONE))[0].summary
    assert (summary["success"], summary["tool_calls"], summary["bad_calls"]) == (1, 1, 0)
    summary = play(script({"content": '[TOOL_CALLS]search_inn[ARGS]{"prices": "expensive"}'}))[0].summary
    assert any("left calls in the text" in note for note in summary["notes"])


# Whose failure it is.


@pytest.mark.parametrize(
    "answer",
    [
        failing(400, {"code": "tool_use_failed", "failed_generation": "search_inn(red"}),
        failing(500, {"message": "Failed to parse tool call arguments as JSON"}),
        answered(None, "function_call_filter: MALFORMED_FUNCTION_CALL"),
    ],
)
def test_a_call_that_the_server_cannot_parse_is_the_agents(answer):
    summary = play(script(answer, OFFER, PHONE), token_budget=10**6)[0].summary
    assert (summary["success"], summary["bad_calls"], summary["retries"], summary["transport_errors"]) == (1, 1, 0, 0)


@pytest.mark.parametrize(
    "answer",
    [
        Raw(200, {"error": {"code": 429, "message": "slow down"}}, SOON),
        Raw(200, {"choices": []}, SOON),
        answered({"content": ""}, "error", error={"code": 502, "message": "the provider went away"}),
        answered({"content": "Try"}, "error"),
        failing(500, {"message": "Context size has been exceeded."}),
        failing(413, {"message": "Request too large on tokens per minute (TPM)", "code": "rate_limit_exceeded"}),
    ],
)
def test_an_outage_is_never_the_agents(answer):
    summary = play(script(OFFER, answer, PHONE))[0].summary
    assert (summary["success"], summary["retries"], summary["requests"]) == (1, 1, 2)


def test_a_server_whose_cache_is_full_gets_fewer_requests_at_once():
    first_wave, inside = threading.Barrier(4, timeout=60), []

    def answer(request):
        inside.append(1)
        if len(server.requests) <= 4:
            first_wave.wait()
        time.sleep(0.01)
        crowded = len(server.requests) <= 4 or len(inside) > 2
        inside.pop()
        if crowded:
            return failing(500, {"message": "Context size has been exceeded."})
        return OFFER if len(request["messages"]) == 2 else PHONE

    with serving(answer) as server:
        assert (
            db.evaluate(db.LLM("m", server.url, parallel=4, retries=2), goals=[GOAL] * 8, user="standard").summary[
                "success"
            ]
            == 1
        )


def test_retries_outlast_a_rate_limits_minute(monkeypatch):
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) if seconds > 1 else sleep(seconds))
    assert play(script(*[Raw(429, {})] * 4, OFFER, PHONE))[0].summary["success"] == 1 and sum(waits) > 60


def test_cut_answers_are_counted_and_named():
    summary = play(script(answered({"content": None, "reasoning_content": "First"}, "length"), OFFER, PHONE))[0].summary
    assert summary["cut_by_length"] == 1 and any("max_tokens" in note for note in summary["notes"])


def test_a_context_that_is_too_short_to_begin_is_the_set_ups_fault_and_is_not_kept():
    with pytest.raises(db.DialogbenchError, match="first request is already too long"):
        play(script(failing(400, {"code": "context_length_exceeded"})), out_dir="out")
    assert play(script(OFFER, PHONE), out_dir="out")[0].summary["success"] == 1


def test_a_server_that_drops_old_messages_stops_the_evaluation_but_dropped_thoughts_do_not():
    with pytest.raises(db.DialogbenchError, match="drops old messages"):
        play(script(counted(SEARCH, 3000), counted(OFFER, 4000), counted(PHONE, 3900)), out_dir="out")
    assert play(script(counted(PHONE, 4100)), out_dir="out")[0].summary["success"] == 1
    thinking = SEARCH | {"reasoning": "A long thought."}
    assert play(script(counted(thinking, 3000), counted(OFFER, 4000), counted(PHONE, 3200)))[0].summary["success"] == 1


def test_thinking_that_is_counted_only_in_the_total_is_paid_for():
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 1110}
    answers = (answered(message, usage=usage) for message in (OFFER, PHONE))
    summary = play(script(*answers), input_price=1, output_price=10)[0].summary
    assert summary["cost"] == pytest.approx(2 * (100 + 1010 * 10) / 1e6)


def test_the_responses_api_gets_its_items_back():
    thought = {"type": "reasoning", "encrypted_content": "c2VjcmV0"}
    search = {"type": "function_call", "call_id": "a", "name": "search_inn", "arguments": "{}"}
    said = [[{"type": "message", "content": [{"type": "output_text", "text": m["content"]}]}] for m in (OFFER, PHONE)]
    answers = (
        Raw(200, {"status": "completed", "output": output, "usage": {"input_tokens": 9, "output_tokens": 2}})
        for output in ([thought, search], *said)
    )
    with serving(script(*answers)) as server:
        summary = db.evaluate(
            db.LLM("m", f"{server.url}/responses", reasoning_effort="low"), goals=[GOAL], user="standard"
        ).summary
    assert (summary["success"], summary["prompt_tokens"], server.paths) == (1, 27, {"/v1/responses"})
    request = server.requests[1]
    assert request["input"][2:4] == [thought, search] and request["input"][4]["call_id"] == "a"
    assert request["reasoning"] == {"effort": "low"} and "name" in request["tools"][0] and not request["store"]
