"""`reports/service.md`: the oracle, the bad agents and the speed, in both built-in worlds."""

import gc
import time
from statistics import fmean, median
from typing import Any

from dialogbench.core.files import read_json
from dialogbench.service.agents import AGENTS, has_occasion
from dialogbench.service.ferries.requests import ferries
from dialogbench.service.retail.requests import KINDS
from dialogbench.service.retail.tools import add_tools
from dialogbench.service.service import Service
from dialogbench.service.task import ServiceSettings, ServiceTask
from scripts.old_reporting import ROOT, SHARED, table, write

RETAIL, TASKS, BAD_TASKS, TIMED = SHARED / "data" / "tau2_retail", 2000, 500, 300
TRIALS = "## Trials with a model as the agent"


def scores(task: ServiceTask) -> dict[str, str]:
    """Each scripted agent's success, on the tasks where its fault applies."""
    goals = [task.goal("test", 0, number) for number in range(TASKS)]
    found = {}
    for name, agent in AGENTS.items():
        chosen = goals if name == "oracle" else [goal for goal in goals if has_occasion(name, goal)][:BAD_TASKS]
        outcomes = []
        for number, goal in enumerate(chosen):
            agent(dialogue := task.begin(goal, number)).play()
            outcomes.append(dialogue.transcript()["success"])
        found[name] = f"{fmean(outcomes):.3f} of {len(outcomes)}"
    return found


def retail_times(copies: int) -> Service:
    """The shop with each user and order copied, under other ids, names and emails."""
    records: dict[str, Any] = read_json(RETAIL / "db.json")
    users, orders = dict(records["users"]), dict(records["orders"])
    for copy in map(str, range(1, copies)):
        for key, user in users.items():
            name = user["name"] | {"last_name": user["name"]["last_name"] + "e" * int(copy)}
            own = {"user_id": key + copy, "email": copy + user["email"], "name": name}
            records["users"][key + copy] = user | own | {"orders": [order + copy for order in user["orders"]]}
        for key, order in orders.items():
            records["orders"][key + copy] = order | {"order_id": key + copy, "user_id": order["user_id"] + copy}
    shop = Service(records, RETAIL / "policy.md")
    add_tools(shop)
    for kind in KINDS:
        shop.request(kind)
    return shop


def speed(service: Service) -> float:
    """Dialogues a second of processor time: the median of five evaluations, once the indexes are built."""
    task, rates = ServiceTask("service", ServiceSettings(data=service)), []
    task.evaluate("oracle", "train", 20, None, 0)
    for seed in range(5):
        gc.collect()
        start = time.process_time()
        task.evaluate("oracle", "train", TIMED, None, seed)
        rates.append(TIMED / (time.process_time() - start))
    return median(rates)


if __name__ == "__main__":
    tasks = [ServiceTask("ferries", ServiceSettings()), ServiceTask("retail", ServiceSettings(data=str(RETAIL)))]
    by_world = [scores(task) for task in tasks]
    rates = {
        "ferries": (speed(ferries()), speed(ferries(10_000))),
        "retail": (speed(retail_times(1)), speed(retail_times(10))),
    }
    trials = (ROOT / "reports" / "service.md").read_text(encoding="utf-8").partition(TRIALS)[2]
    write(
        "service",
        "report-service",
        "Customer service",
        "## The oracle and the bad agents",
        f"Success on test tasks of seed 0, with mixed manners. A bad agent plays the first {BAD_TASKS} tasks in "
        "which its fault applies: those with a change, or for `grant_all` those with a forbidden request that the "
        "tools would allow.",
        table(["agent", "ferries", "retail"], ([f"`{name}`", *(each[name] for each in by_world)] for name in AGENTS)),
        "## Speed",
        "The oracle's dialogues a second of processor time on one core, with drawing the task and the verdict: the "
        f"median of five evaluations of {TIMED}. Reading and indexing the records is not timed. The larger worlds "
        "have ten times the customers, and their bookings or orders.",
        table(
            ["world", "as it is", "ten times the records", "times slower"],
            ([name, f"{usual:.0f}", f"{large:.0f}", f"{usual / large:.2f}"] for name, (usual, large) in rates.items()),
        ),
        TRIALS + trials.rstrip(),
    )
