"""Prints docs/settings.md, from the settings classes."""

from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from dialogbench.acts.task.task import ActTask
from dialogbench.algos.dqn import DQNSettings
from dialogbench.core.registry import ALGORITHMS
from dialogbench.runs.plan import RunSettings
from dialogbench.service.task import ServiceSettings
from dialogbench.talk.llm import ModelSettings
from dialogbench.teams.task import CoverageTask, NavigationTask
from dialogbench.text.env.settings import TextSettings
from dialogbench.tree.env.settings import TreeSettings
from dialogbench.tree.learning.dqn import TreeDQN, TreeDQNSettings
from scripts.old_reporting import table


def meaning(field: Any) -> str:
    """A field's description, with its choices if the description does not name them all."""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    unnamed = any(f"`{choice}`" not in field.description for choice in choices)
    return str(field.description) + f" One of {', '.join(f'`{choice}`' for choice in choices)}." * unnamed


def plain(group: Any, without: Any = None) -> str:
    """One settings class, or what it adds to its parent."""
    rows = [
        [f"`{name}`", "" if f.default is None else f"`{f.default}`", meaning(f)]
        for name, f in group.model_fields.items()
        if not without or name in group.__annotations__
    ]
    return table(["setting", "default", "meaning"], rows)


def listed(settings: Mapping[str, Any]) -> str:
    """Some settings, as a sentence."""
    return ", ".join(f"`{name}={value}`" for name, value in settings.items()) + "."


def presets(*algos: str) -> list[str]:
    """A sentence for each of their presets. A learner also has those of its parent that it does not list."""
    own = [(algo, name, values) for algo in algos for name, values in ALGORITHMS[algo].presets.items() if values]
    return [f"For `{algo}`, the preset `{name}` sets {listed(values)}" for algo, name, values in own]


def team_task(name: str, task: Any) -> list[str]:
    """A team's task, and how it changes the learner's settings."""
    presets = [f"The preset `{preset}` sets {listed(values)}" for preset, values in task.presets.items()]
    return [f"## The task `{name}`", plain(task.Settings), f"Here `tom2c` has {listed(task.defaults)}", *presets]


def side_by_side(*algos: str) -> str:
    """Related algorithms; an empty cell means that the algorithm lacks the setting."""
    groups = [ALGORITHMS[algo].Settings.model_fields for algo in algos]
    fields = {name: field for group in groups for name, field in group.items()}
    rows = [
        [f"`{name}`", *(f"`{g[name].default}`" if name in g else "" for g in groups), meaning(f)]
        for name, f in fields.items()
    ]
    return table(["setting", *algos, "meaning"], rows)


if __name__ == "__main__":
    print(
        "# Settings",
        "`db.train(name=value)` and `papermill ... -p name value` take all of these, in one flat list. `db.evaluate`, "
        "`db.score` and `db.make` take the task's. `make docs` writes this page from the code.",
        "A setting that has no effect beside the others, such as `priority_alpha` with a uniform replay, is warned of.",
        "## The run",
        plain(RunSettings),
        "## The tasks `town`, `multiwoz`, `sgd`, `custom` and `generated`",
        plain(ActTask.Settings),
        "In training, `eval_dialogues` is 300. Under noise it stays 1,000, and `confirm_below` is 0.7. "
        "With `reward=evaluator`, `user` or `convlab3`, `reward_unit` is 40. "
        "The task may also [call for a preset](slots.md#presets).",
        "## Language models",
        "These are `db.LLM`'s, and not a run's. [Language-model agents](agents.md) says what they are for.",
        plain(ModelSettings),
        "## The tasks `ferries`, `retail` and `service`",
        plain(ServiceSettings),
        "## The task `tree`",
        plain(TreeSettings),
        "Here `dqn` has these settings too:",
        plain(TreeDQNSettings, without=DQNSettings),
        "The task calls for the presets `flat` and `tree`.",
        *(f"The preset `{name}` sets {listed(own)}" for name, own in TreeDQN.presets.items()),
        "## The task `text`",
        plain(TextSettings),
        "`horizon` is unused here. For `text_sl`, a pretrained model lowers the default `lr`, to suit its layout.",
        side_by_side("text_sl", "text_rl"),
        *presets("text_sl", "text_rl"),
        *(part for name, task in (("msmtc", CoverageTask), ("cn", NavigationTask)) for part in team_task(name, task)),
        "## Q-learning",
        "For double DQN without the Munchausen bonus, set `munchausen=0` and `double=True`.",
        side_by_side("dqn", "dqfd"),
        *presets("dqn", "dqfd"),
        "## Cloning and policy gradients",
        "For `mle`, `steps` counts examples.",
        side_by_side("mle", "pg", "ppo", "gdpl"),
        *presets("mle", "pg", "ppo", "gdpl"),
        "## Both sides together",
        "`steps` counts exchanges. The presets are [the published form and its baselines](pairs.md#methods).",
        side_by_side("madpl", "crl", "iterdpl"),
        "## Teams",
        side_by_side("tom2c"),
        sep="\n\n",
    )
