"""The gate, an agent on a framework, and serving over MCP."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from xml.etree import ElementTree

import httpx2
import pytest
from conftest import manual
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import dialogbench as db
from dialogbench.api.command import main
from dialogbench.api.gate import chance_of_drop
from dialogbench.runs.task import Evaluation, build_task
from dialogbench.talk.messages import normal_message
from dialogbench.talk.remote import RemoteDialogues
from scripts.endpoints import Raw, RuleAgent, serving

COMMAND = [sys.executable, "-c", "from dialogbench.api.command import main; main()"]


def status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["evaluate", *map(str, arguments)])
    return stopped.value.code


def made_up(*tries, text=""):
    dialogues = [
        {"goal": goal, "try": attempt, "success": won == "+", "failure": {"cause": "rude", "text": text}}
        for attempt, outcomes in enumerate(tries)
        for goal, won in enumerate(outcomes)
    ]
    success = sum(dialogue["success"] for dialogue in dialogues) / len(dialogues)
    return Evaluation({"success": success, "dialogues": len(dialogues), "fingerprint": "f"}, dialogues)


@pytest.mark.parametrize("changes", [[-1] * 7 + [1] * 2, [-3, 2, -1, 0, -4, 1], [2, 2]])
def test_the_p_value_is_the_share_of_all_sign_flips(changes):
    sums = [sum(flipped) for flipped in itertools.product(*((change, -change) for change in changes))]
    assert chance_of_drop(changes) == pytest.approx(sum(total <= sum(changes) for total in sums) / len(sums))


def test_only_a_significant_drop_fails_and_tries_of_one_goal_count_once():
    assert db.gate(made_up("----++"), baseline=made_up("++++++")).passed
    assert not db.gate(made_up("-----+"), baseline=made_up("++++++")).passed
    found = db.gate(made_up(*["--+"] * 4, "++-"), baseline=made_up(*["+++"] * 3, "++-", "+++"))
    assert found.passed and [(row["goal"], row["wins"]) for row in found.regressions] == [(0, 1), (1, 1)]
    assert db.gate(made_up("+++-"), min=0.75) and not db.gate(made_up("+++-"), min=0.76)


def test_an_agent_s_words_stay_text_in_the_report_and_in_junit():
    found = db.gate(made_up("-+", text="\x1b[2J\0]]><b>&\ud800"), min=1, baseline=made_up("++"))
    found.junit("reports/gate.xml")
    failures = [failure.get("message") for failure in ElementTree.parse("reports/gate.xml").iter("failure")]
    assert len(failures) == 2 and "]]><b>&" in failures[1] and "\x1b" not in repr(found)
    db.gate(made_up("-+"), min=0.5).junit("passed.xml")
    assert not list(ElementTree.parse("passed.xml").iter("failure"))


def test_the_command_passes_fails_and_refuses(capsys):
    assert status("rule", "--dialogues", 12, "--user=terse", "--min", 0.8, "--out-dir", "last") == 0
    assert "(95% interval" in capsys.readouterr().out
    assert status("rule", "--user", "terse", "--baseline", "last") == 0
    assert status("silent", "--user", "terse", "--baseline", "last", "--junit", "gate.xml") == 1
    assert re.search(r"FAIL: That is significantly below.*\n.*\n  goal 0: \w", capsys.readouterr().out)
    assert ElementTree.parse("gate.xml").find("testsuite").get("failures") == "1"
    assert status("rule", "--baseline", "nowhere", "--junit", "gate.xml") == 2 and not Path("gate.xml").exists()
    for wrong, message in {
        ("--baseline", "last", "--user", "fickle"): "user was 'terse', and is 'fickle'",
        ("--baseline", "last", "--out-dir", "last"): "the baseline's folder",
        ("--baseline", "nowhere"): "holds no run and no saved evaluation",
        ("--min", "90"): "Setting min",
        ("--noyse", "0.1"): "Did you mean 'noise'",
        ("--basline", "last"): "Did you mean --baseline?",
        ("--noise",): "--name value",
    }.items():
        assert status("rule", *wrong) == 2 and message in capsys.readouterr().err


def test_a_baseline_with_other_requests_is_refused_by_that_name(capsys):
    played = "oracle", "--task", "ferries", "--dialogues", 2
    assert status(*played, "--requests", 1, "--out-dir", "last") == 0
    assert status(*played, "--requests", 2, "--baseline", "last") == 2
    assert "another test: requests was 1, and is 2." in capsys.readouterr().err


@pytest.mark.parametrize("task", ["town", "ferries"])
def test_an_agent_s_exception_shows_its_line_and_the_advice_on_out_dir_is_true(task, capsys):
    source = (
        "class Mine:\n    met = 0\n    def chat(self, text):\n        return 'Bye' * (self.number < 2 or {}['oops'])\n"
    )
    source += "    def __init__(self):\n        self.number = Mine.met = Mine.met + 1\n"
    Path("agent.py").write_text(source)
    command = "agent.py:Mine", "--task", task, "--dialogues", 2, "--out-dir", "out"
    assert status(*command) == 2
    told = capsys.readouterr().err
    assert 'agent.py", line 4, in chat' in told and "1 finished" in told and "unless you edit the agent" in told
    Path("agent.py").write_text(source.replace("< 2", "< 9"))
    assert status(*command) == 2 and "Choose another out_dir" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*not scored")
def test_a_model_with_unscored_dialogues_does_not_pass():
    answers = itertools.chain([Raw(503, {"error": {"message": "down"}})], itertools.repeat({"content": "Goodbye."}))
    with serving(lambda request: next(answers)) as server:
        given = "--dialogues", 2, "--min", 0, "--retries", 0, "--temperature", 0.5, "--parallel", 1
        assert status("m", "--base-url", server.url, *given) == 2 and server.requests[0]["temperature"] == 0.5


@pytest.mark.filterwarnings("default:The dialogues in")
def test_a_gate_on_a_server_plays_anew_and_the_command_speaks_plainly(capsys):
    with serving(lambda request: {"content": "Goodbye."}) as server:
        command = "m", "--base-url", server.url, "--dialogues", 1, "--tries", 2, "--out-dir", "out"
        assert status(*command, "--prompt", "Be brief.") == status(*command, "--prompt", "Be brief.") == 0
        told = capsys.readouterr()
        assert re.match(r"Success 0.000 .* on 1 goals, each tried 2 times", told.out) and "pass:" not in told.out
        assert told.err.startswith("The dialogues in") and server.requests[0]["messages"][0]["content"] == "Be brief."
        for wrong, message in {
            ("--prompt", "Be brief.", "--min", 0): "a gate must play anew",
            ("--promt", "hello"): "Did you mean --prompt?",
            ("--nosie", 0.3): "Did you mean 'noise'?",
            ("--trakcer", "mine"): "Did you mean 'tracker'?",
        }.items():
            assert status(*command, *wrong) == 2 and message in capsys.readouterr().err


def test_the_manual_s_comparison_opens_side_by_side():
    *lines, last = manual("agents.md", "db.gate(").strip().splitlines()
    exec("\n".join([*lines, f"bench = {last}"]), own := {})
    stepper = own["bench"].panel(0)
    now, before = stepper.picture.value.split("The baseline")
    assert "✓ Success" in before and "✓ Success" not in now and not own["bench"].errors + stepper.errors
    assert len(stepper.subject.records) == len(own["found"].regressions) > 30


def test_the_manual_s_agent_on_a_framework_scores_as_the_model_does_alone(monkeypatch):
    Path("agent.py").write_text(source := manual("agents.md", "class Mine"))
    assert len([line for line in source.splitlines() if line]) <= 15
    with serving(RuleAgent()) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        framed, bare = (db.evaluate(agent, dialogues=4) for agent in ("agent.py:Mine", db.LLM("m", server.url)))
    assert [d["success"] for d in framed.dialogues] == [d["success"] for d in bare.dialogues] and bare.summary[
        "success"
    ]


# Over MCP.


@pytest.fixture(scope="module")
def in_process():
    model = RuleAgent()

    def agent(messages, tools):
        return model({"messages": messages, "tools": []})

    return agent, db.evaluate(agent, dialogues=20)


async def ask(client, name, **arguments):
    return json.loads((await client.call_tool(name, arguments)).content[0].text)


async def play_one(client, agent):
    """The loop of any tool-calling agent. Returns the server's last answer."""
    heard = await ask(client, "next_dialogue")
    messages, which = [{"role": "system", "content": heard.get("instructions")}], heard.get("dialogue_id")
    assert heard.keys() <= {"dialogue_id", "user", "ended", "instructions", "finished", "still_open"}
    while not heard.get("ended", True):
        messages.append({"role": "user", "content": heard["user"]})
        while calls := (message := normal_message(agent(messages, []), len(messages))).get("tool_calls"):
            messages.append(message)
            for call in calls:
                arguments = json.loads(call["function"]["arguments"]) | {"dialogue_id": which}
                result = await client.call_tool(call["function"]["name"], arguments)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result.content[0].text})
        messages.append(message)
        heard = await ask(client, "reply_to_user", text=message["content"], dialogue_id=which)
        assert heard.keys() == {"dialogue_id", "user", "ended"}
    return heard


def same_as(expected, folder):
    saved = [json.loads(line) for line in Path(folder, "transcripts.jsonl").read_text().splitlines()]
    summary = json.loads(Path(folder, "result.json").read_text())
    assert saved == json.loads(json.dumps(expected.dialogues)) and summary["success"] > 0.5
    assert db.gate(folder, baseline=expected).p_value == 1


def test_a_client_on_stdio_gets_the_verdicts_of_this_process_and_loses_nothing_by_leaving(in_process):
    agent, expected = in_process
    arguments = [*COMMAND[1:], "serve", "--dialogues", "20", "--out-dir", "out"]

    async def session(dialogues):
        async with Client(StdioServerParameters(command=COMMAND[0], args=arguments, env=dict(os.environ))) as client:
            assert {"next_dialogue", "reply_to_user", "search_inn"} < {
                t.name for t in (await client.list_tools()).tools
            }
            for _ in range(dialogues):
                await play_one(client, agent)
            return await ask(client, "next_dialogue")

    assert asyncio.run(session(7))["dialogue_id"] == 7
    assert "No score yet. Of the 7 dialogues" in repr(db.show("out")) and not db.gate("out", min=0)
    assert asyncio.run(session(13)) == {"finished": True, "still_open": []}
    same_as(expected, "out")


@contextmanager
def http_server():
    command = [*COMMAND, "serve", "--dialogues", "20", "--out-dir", "out", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving at"))
            yield line.split()[2], line.split()[-1]
        finally:
            server.kill()


@asynccontextmanager
async def connected(url, token):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    async with http, Client(streamable_http_client(url, http_client=http)) as client:
        yield client


def test_clients_on_http_need_the_token_and_play_several_dialogues_at_once(in_process):
    agent, expected = in_process

    async def worker(url, token):
        async with connected(url, token) as client:
            while "finished" not in await play_one(client, agent):
                pass

    async def both(url, token):
        await asyncio.gather(worker(url, token), worker(url, token))

    with http_server() as (url, token):
        assert url.startswith("http://127.0.0.1:")
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert httpx2.post(url, json={}, headers=headers, trust_env=False).status_code == 401
        asyncio.run(both(url, token))
    same_as(expected, "out")


def test_a_wrong_call_spoils_nothing_and_a_lost_place_is_found_again():
    remote = RemoteDialogues(build_task("town", {}).scenarios("dev", 2, None, 0), 1, None, lambda: None)
    with pytest.raises(db.DialogbenchError, match="No dialogue is open"):
        remote.call("reply_to_user", {"text": "Hello"})
    _, second = (remote.call("next_dialogue", {}) for _ in range(2))
    for name, arguments, message in [
        ("reply_to_user", {"text": "Hello"}, r"open dialogues as dialogue_id: \[0, 1\]"),
        ("reply_to_user", {"dialogue_id": 0, "text": 3}, "needs `text`"),
        ("search_in", {"dialogue_id": "1"}, "Did you mean 'search_inn'"),
    ]:
        with pytest.raises(db.DialogbenchError, match=message):
            remote.call(name, arguments)
    assert remote.call("next_dialogue", {}) == {"finished": True, "still_open": [0, 1]}
    assert remote.call("next_dialogue", {"dialogue_id": 1})["messages"] == [{"role": "user", "content": second["user"]}]
