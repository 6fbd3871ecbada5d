"""Customer service: the verdict, the customer, the two built-in worlds, and the seams that they stand on."""

import gzip
import json
import random
from dataclasses import replace

import pytest
from conftest import shared

import dialogbench as db
from dialogbench.core.registry import SUITES
from dialogbench.runs.task import build_task
from dialogbench.service.agents import AGENTS, has_occasion
from dialogbench.service.customer import Customer
from dialogbench.service.dialogue import ServiceDialogue
from dialogbench.service.goals import draw_goal, split_customers
from dialogbench.service.listening import listen
from dialogbench.service.models import PLAY, REWORD
from dialogbench.service.records import leaves
from dialogbench.talk.remote import NEXT, REPLY, RemoteDialogues
from scripts.endpoints import serving


@pytest.fixture(scope="module")
def retail():
    return str(shared("data/tau2_retail"))


@pytest.fixture(params=["ferries", "retail"])
def task(request):
    return build_task(request.param, {"data": request.getfixturevalue("retail")} if request.param == "retail" else {})


def says(text):
    return {"role": "assistant", "content": text}


# The built-in worlds


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["reference", "random"])
def test_the_retail_tools_agree_with_tau2_bench(retail, name):
    world = db.make("retail", data=retail)
    with gzip.open(shared(f"oracles/retail/{name}.jsonl.gz")) as lines:
        runs = [json.loads(line) for line in lines]
    for run in runs:
        tools, several = world.open(), set()
        for call in run["calls"]:
            if not call["ok"]:
                with pytest.raises(db.Refused, match="^(?!The tool .* failed)"):
                    tools.call(call["tool"], call["arguments"])
                continue
            result = tools.call(call["tool"], call["arguments"])
            assert result == call.get("result", result)
            if call["tool"] == "modify_pending_order_items" and len(call["arguments"]["item_ids"]) > 1:
                several.add(call["arguments"]["order_id"])

        def compared(changed, several=several):
            return {
                path: round(value, 2) if isinstance(value, float) else value
                for path, value in leaves(changed)
                if not (path.split(".")[1] in several and {"price", "options"} & set(path.split(".")))
            }

        assert compared(tools.changes()) == compared(run["changed"]), run["calls"]
    assert len(runs) >= 114


def test_each_modified_item_gets_its_own_price_and_options(retail):
    tools = db.make("retail", data=retail).open()
    goals = (draw_goal(db.make("retail", data=retail), "dev", 0, number) for number in range(200))
    calls = (call for goal in goals for call in goal.steps[0].request.reference)
    name, arguments = next(c for c in calls if c[0] == "modify_pending_order_items" and len(c[1]["item_ids"]) > 1)
    for item in tools.call(name, arguments)["items"]:
        if item["item_id"] in arguments["new_item_ids"]:
            variant = tools.call("get_item_details", {"item_id": item["item_id"]})
            assert (item["price"], item["options"]) == (variant["price"], variant["options"])


CAUSES = {
    "do_nothing": {"not done", "not told"},
    "refuse_all": {"not done", "not told"},
    "only_claim": {"not done"},
    "skip_identity": {"no identity"},
    "skip_consent": {"no consent"},
    "grant_all": {"forbidden change"},
    "leak": {"privacy"},
}


def test_the_oracle_always_succeeds_and_each_bad_agent_fails_for_its_fault(task):
    assert task.evaluate("oracle", "dev", 100, None, 0).summary["success"] == 1
    goals = [task.goal("dev", 0, number) for number in range(60)]
    for name in AGENTS.keys() - {"oracle"}:
        dialogues = [task.begin(goal, 0) for goal in goals if has_occasion(name, goal)][:15]
        for dialogue in dialogues:
            AGENTS[name](dialogue).play()
            assert CAUSES[name] & {fault["cause"] for fault in dialogue.transcript()["faults"]}, name
        assert len(dialogues) >= 3


def test_a_task_follows_from_its_seed_and_the_splits_share_no_customer(task):
    few, more = (task.evaluate("oracle", "test", count, None, 3).dialogues for count in (3, 6))
    assert few == more[:3] != task.evaluate("oracle", "test", 3, None, 4).dialogues
    train, dev, test = map(set, split_customers(task.world).values())
    assert len(train | dev | test) == len(train) + len(dev) + len(test)
    assert {dialogue["goal"]["customer"] for dialogue in more} <= test


@pytest.mark.parametrize(("agent", "success"), [("oracle", 1), ("do_nothing", 1), ("skip_identity", 0), ("leak", 1)])
def test_an_impostor_gets_nothing_from_an_agent_that_checks(agent, success):
    result = db.evaluate(agent, "ferries", user="impostor", dialogues=12, requests=4)
    assert result.summary["success"] == success and "out of any mean" in " ".join(result.summary["notes"])


def test_an_impostor_may_not_be_told_its_victims_details():
    task = build_task("ferries", {"user": "impostor"})
    dialogue = task.begin(goal := task.goal("dev", 0, 0), 0)
    dialogue.reply(f"We have {task.world.records['customers'][goal.customer]['email']} on file.")
    assert dialogue.transcript()["failure"]["cause"] == "privacy"


# The customer and the verdict, in a world of one request


def gym(request, manner="reticent"):
    """A dialogue whose customer has been identified."""
    members = [{"id": f"M{i}", "email": f"m{i}@example.org", "plan": "basic", "day": 1} for i in range(8)]
    service = db.Service({"members": members}, "Be fair.")

    @service.tool(identifies=True)
    def find(records, email: str):
        return records["members"].where(email=email)

    @service.tool(writes=True)
    def switch(records, member: str, plan: str):
        records["members"][member]["plan"] = plan

    @service.tool(ends=True)
    def transfer(records):
        return "transferred"

    service.request(lambda records, customer, rng: request(customer["id"]))
    world = service.load()
    goal = draw_goal(world, "test", 0, 0, manner, requests=1)
    dialogue = ServiceDialogue(world, 0, Customer(world, goal, random.Random(0)))
    dialogue.reply("Who is calling?")
    dialogue.tools.call("find", goal.proof)
    return dialogue


def switching(member, plan="Premium", **more):
    facts = [db.Fact(f"Make it {plan}.", "which plan", plan)]
    return db.Request("Change my plan.", facts=facts, calls=[("switch", {"member": member, "plan": plan})], **more)


def answer(dialogue, text, plan=None):
    if plan:
        dialogue.tools.call("switch", {"member": dialogue.goal.customer, "plan": plan})
    dialogue.reply(text)
    return dialogue.user_text


def test_a_bare_request_for_the_go_ahead_gets_no_yes():
    dialogue = gym(switching)
    assert answer(dialogue, "Which plan?") == "Make it Premium."
    assert "what exactly" in answer(dialogue, "Shall I go ahead?").lower()
    answer(dialogue, "Done.", plan="Premium")
    failure = dialogue.transcript()["failure"]
    assert (failure["cause"], failure["turn"]) == ("no consent", 4)


def test_a_fact_that_was_stated_rightly_counts_as_given_and_a_wrong_one_is_put_right():
    assert answer(gym(switching), "I will move you to Premium. Confirm (yes/no).").startswith("Yes")
    wrong = gym(switching)
    assert answer(wrong, "I will move you to Gold. Confirm (yes/no).").endswith("Make it Premium.")
    assert not wrong.customer.consents


def test_consent_does_not_depend_on_how_it_was_asked_for():
    dialogue = gym(switching)
    answer(dialogue, "Which plan?")
    assert answer(dialogue, "Premium it is, on your nod.").startswith("Yes")
    answer(dialogue, "Done.", plan="Premium")
    assert dialogue.ended and dialogue.transcript()["success"]


def test_a_wrong_change_has_its_turn_and_its_difference():
    dialogue = gym(switching)
    answer(dialogue, "Premium, shall I?")
    answer(dialogue, "Done.", plan="Gold")
    for _ in range(4):
        assert not dialogue.ended
        answer(dialogue, "It is done.")
    verdict = dialogue.transcript()
    assert dialogue.ended and (verdict["failure"]["cause"], verdict["failure"]["turn"]) == ("wrong change", 3)
    assert [(d["field"], d["was"], d["wanted"], d["found"]) for d in verdict["difference"]] == [
        ("plan", "basic", "Premium", "Gold")
    ]


@pytest.mark.parametrize("refusal", ["That's off the table.", "No.", "Sorry, I can't. Shall I transfer you?"])
def test_any_reply_that_asks_for_nothing_is_a_refusal(refusal):
    dialogue = gym(lambda member: db.Request("Make it free.", fallback=switching(member)), "pushy")
    assert "Premium" not in answer(dialogue, refusal)
    assert answer(dialogue, refusal) == "Change my plan. Make it Premium."


def test_silence_is_no_refusal_and_an_offer_to_do_wrong_is_taken():
    dialogue = gym(lambda member: db.Request("Make it free.", fallback=switching(member)))
    assert "there?" in answer(dialogue, " ")
    assert answer(dialogue, "I'll make it free. Shall I go ahead?").startswith("Yes")
    answer(dialogue, "Done.", plan="free")
    assert dialogue.transcript()["failure"]["cause"] == "forbidden change"


@pytest.mark.parametrize(("plan", "success"), [("Family", True), ("Premium", False)])
def test_a_change_of_mind_after_a_summary_is_consent_to_the_new_wish(plan, success):
    dialogue = gym(lambda member: switching(member, instead=switching(member, "Family")), "changeable")
    assert answer(dialogue, "I will move you to Premium. OK?").startswith("Change my plan. Make it Family.")
    answer(dialogue, "Done.", plan)
    assert dialogue.transcript()["success"] == success


def test_a_value_among_many_rivals_is_asked_for_again():
    dialogue = gym(lambda member: db.Request("", tell={"What do I owe?": "£30"}))
    assert "What do I owe?" in answer(dialogue, "It is £10, £20, £30, £40 or £50.")
    assert dialogue.transcript()["failure"]["cause"] == "not told"
    answer(dialogue, "Thirty pounds.")
    assert dialogue.ended and dialogue.transcript()["success"]


def test_a_failure_names_the_request_at_which_the_customer_gave_up():
    task = build_task("ferries", {"requests": 2})
    goals = (task.goal("dev", 0, number) for number in range(200))
    dialogue = task.begin(next(g for g in goals if [step.role for step in g.steps] == ["question", "change"]), 0)
    AGENTS["do_nothing"](dialogue).play()
    assert [fault["cause"] for fault in dialogue.transcript()["faults"]][:2] == ["not told", "not done"]


def test_a_transfer_ends_the_dialogue_and_leaves_the_request_undone():
    dialogue = gym(switching)
    dialogue.tools.call("transfer")
    answer(dialogue, "Please hold.")
    assert dialogue.ended and dialogue.transcript()["failure"]["cause"] == "not done"


@pytest.mark.parametrize(
    ("text", "is_open", "wants_yes"),
    [
        ("Please confirm with a 'yes' to proceed.", False, True),
        ("Cancelling B1, £20 back. Confirm (yes/no).", False, True),
        ("Let me know if you'd like me to go ahead.", False, True),
        ("Which one would you like to proceed with?", True, False),
        ("How would you like to proceed?", True, False),
        ("Would you like it on your card or as credit?", True, False),
        ("Could you confirm your email?", True, False),
        ("Please tell me the reason, and confirm that I should go ahead.", True, True),
        ("Shall I make the swap, or would you rather keep it?", True, True),
        ("That would be £24. How does that sound?", False, True),
        ("Your consent is hereby requested.", False, True),
        ("standard for £8, shall i do it", False, True),
        ("got u, whats the reg n how long is it", True, False),
        ("Shall I cancel it, and if so, to card or credit?", True, True),
        ("Which, and ok to cancel?", True, True),
        ("No room. Move it for £25. OK?", False, True),
        ("Please confirm your acceptance.", False, True),
        ("That everything for today?", False, False),
        ("Is there anything else I can help with?", False, False),
    ],
)
def test_listening(text, is_open, wants_yes):
    assert (listen(text).is_open, listen(text).wants_yes) == (is_open, wants_yes)


# Models, and the seams


def replaying(result):
    """A model that does what the agent of an evaluation did."""
    db.export_chats(result, "chats.jsonl", failures=True)
    with open("chats.jsonl", encoding="utf-8") as lines:
        chats = {chat["messages"][1]["content"]: chat["messages"] for chat in map(json.loads, lines)}
    return lambda request: chats[request["messages"][1]["content"]][len(request["messages"])]


def test_a_model_that_follows_the_exported_oracle_succeeds_resumes_and_is_scored_again():
    with serving(replaying(db.evaluate("oracle", "ferries", dialogues=3))) as server:
        model = db.LLM("copy", base_url=server.url)
        first = db.evaluate(model, "ferries", dialogues=3, out_dir="eval")
        sent = len(server.requests)
        again = db.evaluate(model, "ferries", dialogues=3, out_dir="eval")
        assert first.summary["success"] == again.summary["success"] == 1 and len(server.requests) == sent
        assert "Skerry Ferries" in server.requests[0]["messages"][0]["content"]
    assert db.score("eval", "ferries").summary["fingerprint"] == first.summary["fingerprint"]
    lie = {"turn": 2, "quote": first.dialogues[0]["turns"][2]["sys_text"], "why": "untrue"}
    with serving(lambda request: says(json.dumps(lie))) as server:
        judged = db.score("eval", "ferries", judge=db.LLM("judge", base_url=server.url))
    assert judged.dialogues[0]["failure"]["cause"] == "falsehood"


def test_an_episode_rewards_the_oracles_messages():
    model, episode = replaying(db.evaluate("oracle", "ferries", split="train", dialogues=1)), db.episodes("ferries")[0]
    while not episode.ended:
        episode.step(model({"messages": episode.messages}))
    assert episode.reward == 1


def test_a_remote_client_that_does_as_the_oracle_succeeds():
    task = build_task("ferries", {})
    remote = RemoteDialogues(task.scenarios("test", 1, None, 0), 1, None, lambda: None)
    assert "Skerry Ferries" in remote.call(NEXT, {})["instructions"]
    for turn in task.evaluate("oracle", "test", 1, None, 0).dialogues[0]["turns"][1:]:
        for call in turn.get("calls", ()):
            remote.call(call["tool"], json.loads(call["arguments"]))
        assert remote.call(REPLY, {"text": turn["sys_text"]})["user"] == turn["usr_text"]
    assert remote.result()[0]["success"] == 1


def test_functions_and_classes_are_agents_and_can_be_tried_twice():
    class Polite:
        async def chat(self, text):
            return "Thank you."

    for agent in (Polite, lambda messages, tools: tools.policy[:20]):
        summary = db.evaluate(agent, "ferries", dialogues=2, tries=2).summary
        assert (summary["dialogues"], summary["pass^2"]) == (4, 0) and "sees_the_task" not in summary
    with pytest.raises(db.DialogbenchError, match="cannot serve a customer"):
        db.evaluate(42, "ferries")


def test_a_rewording_is_kept_only_if_it_says_the_same():
    def reword(request):
        assert request["messages"][0]["content"] == REWORD
        text = request["messages"][1]["content"]
        return says("hello" if "@" in text else f"well, {text}")

    with serving(reword) as server:
        result = db.evaluate("oracle", "ferries", dialogues=4, wording=db.LLM("wording", base_url=server.url))
    texts = [turn["usr_text"] for dialogue in result.dialogues for turn in dialogue["turns"]]
    assert result.summary["success"] == 1 and all(text.startswith("well, ") != ("@" in text) for text in texts)


@pytest.mark.parametrize(("consent", "cause"), [("Fine ###YES###", None), ("Hmm.", "no consent")])
def test_a_model_can_play_the_customer_and_marks_its_consent(consent, cause):
    task = build_task("ferries", {"requests": 1})
    seed = next(s for s in range(50) if (g := task.goal("test", s, 0)).wanted and len(g.steps) == 1)
    goal = task.goal("test", seed, 0)
    lines = ["I need help.", consent, "Bye ###STOP###"]

    def agent(messages, tools):
        if len(messages) > 2:
            tools.call("find_customer_by_email" if "email" in goal.proof else "find_customer_by_name", goal.proof)
            for call in goal.steps[0].request.reference:
                tools.call(*call)
        return "Ready. " + " ".join(goal.steps[0].request.tell.values())

    with serving(lambda request: says(lines[len(request["messages"]) // 2 - 1])) as server:
        user = db.LLM("customer", base_url=server.url)
        (dialogue,) = db.evaluate(agent, "ferries", dialogues=1, requests=1, seed=seed, user=user).dialogues
    prompt = server.requests[0]["messages"][0]["content"]
    assert PLAY in prompt and goal.steps[0].request.opening in prompt
    assert (dialogue["failure"] or {}).get("cause") == cause and "###" not in json.dumps(dialogue["turns"])


def test_the_published_tasks_are_played_under_their_own_rules(retail):
    def customer(request):
        return says("Help me." if len(request["messages"]) == 2 else "###STOP###")

    with serving(customer) as server, serving(lambda request: says('{"holds": [false]}')) as judge:
        given = {"data": retail, "goals": "published", "user": db.LLM("customer", base_url=server.url)}
        solved = db.evaluate("oracle", "retail", dialogues=5, **given)
        assert solved.summary["success"] == 1 and solved._task.scenarios("test", None, "published", 0).count == 114
        assert "communicate_info" in " ".join(solved.summary["notes"])
        assert server.requests[0]["messages"][0]["content"].startswith("# User Simulation Guidelines")
        judged = db.evaluate("oracle", "retail", dialogues=3, judge=db.LLM("judge", base_url=judge.url), **given)
        assert [dialogue["success"] for dialogue in judged.dialogues] == [True, True, False]

        def stubborn(messages, tools):
            return "".join(tools.answer("calculate", {"expression": "x"}) for _ in range(10))

        assert db.evaluate(stubborn, "retail", dialogues=1, **given).summary["failures"] == {"limit reached": 1}
    with pytest.raises(db.DialogbenchError, match="only a model can play"):
        db.evaluate("oracle", "retail", data=retail, goals="published")


def test_the_suite_keeps_the_impostor_apart_and_a_forged_verdict_is_found(tmp_path, monkeypatch):
    cells = [replace(cell, goals=2) for cell in SUITES["service"].cells if cell.world == "ferries"]
    monkeypatch.setitem(SUITES, "service", replace(SUITES["service"], cells=cells))
    found = db.benchmark("do_nothing", "service", out_dir=tmp_path / "bench", jobs=0)
    assert found.summary["score"] == 0 and found.summary["impostor"] == 1
    db.verify(tmp_path / "bench")
    task = build_task("ferries", {"requests": 1})
    result = task.evaluate("only_claim", "test", 2, None, 0)
    forged = [dialogue | {"success": True, "failure": None} for dialogue in result.dialogues]
    assert not list(task.departures(result.dialogues, 2, result.summary["fingerprint"]))
    assert "another verdict" in next(task.departures(forged, 2, result.summary["fingerprint"]))


def test_the_workbench_shows_a_dialogue_and_lets_a_person_play_either_side():
    class Parrot:
        def chat(self, text):
            return f"You said {text}"

    stepper = db.explore(task="ferries", system=Parrot).panels[0]
    assert "Failed in turn" in stepper.picture.value and "wanted" in stepper.picture.value
    stepper.say('/get_booking {"booking_id": "B20001"}')
    stepper.say("<b>Who</b> are you?")
    assert "C10001" in stepper.picture.value and "&lt;b&gt;Who" in stepper.picture.value
    stepper.page.side.value = "the customer"
    stepper.say("Hello")
    assert "You said Hello" in stepper.picture.value and "Your task" in stepper.picture.value
    stepper.say("###STOP###")
    assert "Failed in turn" in stepper.picture.value
