"""Prints docs/settings.md. Each default is read from a run's plan, and so is the one that runs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from dialogbench.algos.learner import LearnerSettings
from dialogbench.runs.plan import Plan, RunSettings, make_plan
from dialogbench.service.task import ServiceSettings
from dialogbench.talk.llm import ModelSettings

Fields = Mapping[str, FieldInfo]
ACT_LEARNERS = ("dqn", "dqfd", "mle", "pg", "ppo", "gdpl", "madpl")
SHARED = LearnerSettings.model_fields


@cache
def plan(algo: str, task: str = "town", **given: Any) -> Plan:
    """What `db.train` would run."""
    return make_plan({"algo": algo, "task": task, **given})


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown."""
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def meaning(field: FieldInfo) -> str:
    """A field's description, with its choices if the description does not name them all."""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if all(f"`{choice}`" in str(field.description) for choice in choices):
        return str(field.description)
    return f"{field.description} One of {', '.join(f'`{choice}`' for choice in choices)}."


def described(fields: Fields, values: Mapping[str, Any] | None = None) -> str:
    """A list of settings, each with its default if it has one. Without `values`, those are the fields' own."""
    lines = []
    for name, field in fields.items():
        default = field.default if values is None else values[name]
        lines.append(f"- `{name}{'' if default is None else f'={default}'}`: {meaning(field)}")
    return "\n".join(lines)


def listed(values: Mapping[str, Any]) -> str:
    """Some settings, for a sentence."""
    return ", ".join(f"`{name}={value}`" for name, value in values.items())


def changes(new: Plan, old: Plan, besides: Iterable[str] = ()) -> dict[str, Any]:
    """The defaults of `new` that differ from those of `old`."""
    before, passed_over = old.settings, {*new.given, *new.task.Settings.model_fields, *besides}
    return {
        name: value
        for name, value in new.settings.items()
        if before.get(name, value) != value and name not in passed_over
    }


def task(new: Plan) -> str:
    """A task's settings."""
    return described(new.task.Settings.model_fields, new.settings)


def learner(new: Plan, old: Plan | None = None) -> str:
    """A learner's own settings, or how they differ from those of `old`. It repeats nothing from the table."""
    fields, name = new.learner.Settings.model_fields, f"`{new.run.algo}`"
    in_the_table = new.run.task == "town" and new.run.algo in ACT_LEARNERS
    if old:
        known = old.learner.Settings.model_fields
        where = "" if old.run.task == new.run.task else f" in `{old.run.task}`"
        text = f"{name} has the settings of `{old.run.algo}`{where}"
        if lacking := [f"`{setting}`" for setting in known if setting not in fields]:
            text += f", less {', '.join(lacking)}"
        if changed := changes(new, old, SHARED if in_the_table else ()):
            text += f", with {listed(changed)}"
    else:
        known, text = SHARED, f"{name} has the shared settings"
        if not in_the_table:
            shared = {setting: new.settings[setting] for setting in (*SHARED, "eval_dialogues")}
            text += f", with {listed(shared)}"
    added = {setting: field for setting, field in fields.items() if setting not in known}
    return f"{text}. It adds:\n\n{described(added, new.settings)}" if added else f"{text}."


def shared_table() -> str:
    """The settings that every learner has, with a column for each learner of dialogue acts."""
    rows, alike = [], {}
    for name, field in SHARED.items():
        defaults = [str(plan(algo).settings[name]) for algo in ACT_LEARNERS]
        if len(set(defaults)) == 1:
            alike[name] = field
        else:
            rows.append([f"`{name}`", *defaults, meaning(field)])
    return f"{table(['setting', *ACT_LEARNERS, 'meaning'], rows)}\n\n{described(alike, plan('dqn').settings)}"


def under(**condition: Any) -> str:
    """How the learners' defaults change with a condition."""
    changed = {algo: changes(plan(algo, **condition), plan(algo)) for algo in ACT_LEARNERS[:-1]}
    return "\n".join(f"- `{algo}`: {listed(values)}" for algo, values in changed.items() if values)


def page() -> str:
    """The whole page."""
    dqn, tree, text, coverage = plan("dqn"), plan("dqn", "tree"), plan("text_sl", "text"), plan("tom2c", "msmtc")
    navigation = plan("tom2c", "cn")
    parts = [
        "# Settings",
        "`db.train(name=value)` and `papermill ... -p name value` take all of these, in one flat list. `db.evaluate`, "
        "`db.score` and `db.make` take the task's. Each stands here with the default that a run gets, if it has one. "
        "A [preset](training.md#presets) changes several at once, and `run.settings` holds all that a run really used.",
        "## The run",
        described(RunSettings.model_fields, dqn.settings),
        "## Tasks in dialogue acts",
        "These are `town`, `multiwoz`, `sgd`, `custom` and `generated`.",
        task(dqn),
        "## Learners",
        "Every learner has these shared settings.",
        shared_table(),
        "### Q-learning",
        learner(dqn),
        learner(plan("dqfd"), dqn),
        "### Cloning and policy gradients",
        learner(plan("mle")),
        learner(plan("pg"), plan("mle")),
        learner(plan("ppo"), plan("pg")),
        learner(plan("gdpl"), plan("ppo")),
        "### Both sides together",
        learner(plan("madpl")),
        learner(plan("crl"), plan("madpl")) + " " + learner(plan("iterdpl"), plan("madpl")),
        "### Defaults that follow the task",
        "With any `noise` or `train_noise`, training has "
        f"`confirm_below={plan('dqn', noise=0.2).settings['confirm_below']}`, and:",
        under(noise=0.2),
        "With `init=pretrained`:",
        under(init="pretrained"),
        "`network=mlp` and `protocol=convlab2` call for the `flat` presets, which are in each learner's notebook.",
        "## Language models",
        "These are the arguments of `db.LLM`.",
        described(ModelSettings.model_fields),
        "## Customer service",
        described(ServiceSettings.model_fields),
        "## Tree search",
        task(tree),
        "Here " + learner(tree, dqn),
        "## The task `text`",
        task(text),
        "For `text_rl`, `steps` counts exchanges and `num_envs` the goals in an update. `horizon` is unused here.",
        learner(text),
        learner(plan("text_rl", "text"), text),
        "## Teams",
        "These are the settings of `msmtc`.",
        task(coverage),
        f"`cn` has {listed(navigation.task.settings.model_dump())}.",
        learner(coverage),
        "In `cn`, " + learner(navigation, coverage),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
