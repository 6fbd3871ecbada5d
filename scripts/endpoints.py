"""A chat completions server on loopback, and scripted agents to put behind it."""

import copy
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from dialogbench.acts.data.words import slot_word
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.participants.channel import Acts
from dialogbench.acts.participants.functions import ROW_ID, catalogue
from dialogbench.acts.participants.relay import Relay
from dialogbench.acts.participants.tools import Tools, state_behind
from dialogbench.acts.task.channels import wording_of
from dialogbench.acts.task.task import ActTask
from dialogbench.core.files import digest
from dialogbench.runs.task import build_task

Message = dict[str, Any]


class Raw(NamedTuple):
    """An answer as it goes over the wire."""

    status: int
    body: Any
    headers: Mapping[str, str] = {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: "Server"

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(dict(self.headers))
        self.server.paths.add(self.path)
        due, answer = time.monotonic() + self.server.latency, self.server.answer(request)
        if not isinstance(answer, Raw):
            usage = {"prompt_tokens": len(json.dumps(request)) // 4, "completion_tokens": len(json.dumps(answer)) // 4}
            usage["total_tokens"] = sum(usage.values())
            about = {"id": "0", "object": "chat.completion", "created": 0, "model": request["model"], "usage": usage}
            answer = Raw(200, about | {"choices": [{"index": 0, "message": answer, "finish_reason": "stop"}]})
        time.sleep(max(0.0, due - time.monotonic()))
        body = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    """`answer` turns a request into a message, or into a `Raw` answer."""

    request_queue_size = 256

    def __init__(self, answer: Callable[[Message], Message | Raw], latency: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.latency, self.url = answer, latency, f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.paths = list[Message](), list[dict[str, str]](), set[str]()

    def handle_error(self, *arguments: Any) -> None:
        """A client that was killed is no fault."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


@contextmanager
def serving(answer: Callable[[Message], Message | Raw], latency: float = 0.0) -> Iterator[Server]:
    """A running server."""
    with Server(answer, latency) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def calling(name: str, arguments: Any, id: str = "call") -> Message:
    """A message with one tool call."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class _Unanswered(Exception):
    """The call that has to go to the client before the reply can be made."""


class _RemoteTools(Tools):
    """Tools whose results are read from the messages."""

    def __init__(self, tools: Tools, results: Sequence[Message]) -> None:
        super().__init__(state_behind(tools))
        self._results, self.rows = iter(results), list[dict[str, str]]()

    def _result(self, verb: str, label: str, values: Mapping[str, Any]) -> Any:
        domain, names = (
            self._game.world.by_label.get(label) or self._game.world.by_name[label],
            catalogue(self._game.world),
        )
        if (result := next(self._results, None)) is None:
            arguments = {names.slots[domain.name].get(slot, slot): value for slot, value in values.items()}
            raise _Unanswered(calling(f"{verb}_{names.domains[domain.name]}", arguments))
        return json.loads(result["content"])

    def search(self, domain: str, constraints: Mapping[str, Any] | None = None) -> list[dict[str, str]]:
        self.rows, known = (
            self._result("search", domain, constraints or {}).get("rows", []),
            self._game.world.by_label[domain],
        )
        names = catalogue(self._game.world).slots[known.name]
        labels = {names.get(slot.name, slot.name): slot.label for slot in known.slots}
        return [{labels[name]: value for name, value in row.items() if name in labels} for row in self.rows]

    def book(self, domain: str, row: Any, details: Mapping[str, Any]) -> str | None:
        table = self._game.tables[domain]
        named = {table.domain.entity: row[table.domain.entity]} if table.domain.entity else {}
        arguments = {**named, ROW_ID: table.rows_holding(row)[0], **details}
        reference: str | None = self._result("book", domain, arguments).get("reference")
        return reference


class RuleAgent:
    """The rule system as a served model. It reads the user's words, calls the tools, and speaks in held-out phrasings.

    It knows the tables, but never sees a goal. `style` is one of `STYLES`.
    """

    def __init__(self, style: str = "held out", task: str = "town", **settings: Any) -> None:
        built = build_task(task, settings)
        assert isinstance(built, ActTask)
        self.style, self.game, self.channel = style, built.game, built.channels.in_words("test")
        self._tools = Conversation(built.game, built.settings, {}).tools()
        self._lock = threading.Lock()  # branches of one conversation share their working memory
        self._start, self._states = Relay(self._tools, "rule"), dict[str, Relay]()

    def _reply(self, before: Sequence[Message], text: str, results: Sequence[Message]) -> tuple[Relay, Acts, Any]:
        relay: Any = copy.copy(self._states[_key(before)] if before[1:] else self._start)
        relay._talk, relay._references = relay._talk.copy(), dict(relay._references)
        relay._tools = tools = _RemoteTools(self._tools, results)
        relay._talk.user_moves([act for act in relay._talk.understand(self.channel, text)[0] if act[0] != "bye"])
        if (domain := self.game.world.by_label.get(relay._talk.topic)) and domain.size:
            belief = relay.belief.get(domain.name, {})
            tools.search(domain.label, {s.name: belief[s.name] for s in domain.having("search") if s.name in belief})
        return relay, relay._reply(), tools.rows

    def __call__(self, request: Message) -> Message:
        messages = request["messages"]
        last = max(place for place, message in enumerate(messages) if message["role"] == "user")
        results = [message for message in messages[last:] if message["role"] == "tool"]
        try:
            with self._lock:
                relay, acts, rows = self._reply(messages[:last], messages[last]["content"], results)
        except _Unanswered as call:
            return dict(call.args[0])
        self._states[_key(messages)] = relay
        if any(tool["function"]["name"] == "reply" for tool in request["tools"]):
            return calling("reply", {"acts": acts})
        return {"role": "assistant", "content": STYLES[self.style](self, acts, relay._talk.topic, rows, len(messages))}

    def said(self, acts: Acts, topic: str, seed: int) -> str:
        """In held-out phrasings."""
        return wording_of(self.game.world, True).say("sys", acts, topic, seed)

    def facts(self, acts: Acts) -> list[tuple[str, str]]:
        """The word and the value of each fact but a name."""
        world, facts = self.game.world, []
        for intent, label, slot, value in acts:
            domain = world.by_label.get(label)
            if (
                domain
                and intent == "Inform"
                and slot in domain.by_label
                and domain.by_label[slot].name != domain.entity
            ):
                facts.append((slot_word(domain, domain.by_label[slot].name), value))
        return facts

    def others(self, acts: Acts) -> Acts:
        """The acts that are no such fact."""
        return [act for act in acts if not self.facts([act])]


def _key(messages: Sequence[Message]) -> str:
    """All that the agent's state depends on: the user's words, and what the tools answered."""
    return digest([m["content"] for m in messages if m["role"] in ("user", "tool") and "told" not in m["content"][:8]])


def _in_markdown(agent: RuleAgent, acts: Acts, topic: str, rows: Any, seed: int) -> str:
    listed = "".join(f"\n- **{word.capitalize()}:** {value.title()}" for word, value in agent.facts(acts))
    return f"Great! {agent.said(agent.others(acts), topic, seed)}" + f"\n\nHere are the details:\n{listed}" * bool(
        listed
    )


STYLES: dict[str, Callable[[RuleAgent, Acts, str, Any, int], str]] = {
    "held out": lambda agent, acts, topic, rows, seed: agent.said(acts, topic, seed),
    "markdown": _in_markdown,
}
