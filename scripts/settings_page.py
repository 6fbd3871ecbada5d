"""Prints docs/settings.md, from the settings classes."""

from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.learning.defaults import SLOTS, SLOTS_WHEN_HARD, WITH_CONVLAB3, WITHOUT_NOISE
from dialogbench.acts.task.task import ActTask
from dialogbench.algos.dqn import DQNSettings
from dialogbench.core.registry import ALGORITHMS
from dialogbench.runs.plan import RunSettings
from dialogbench.service.task import ServiceSettings
from dialogbench.talk.llm import ModelSettings
from dialogbench.teams.task import CoverageTask, NavigationTask
from dialogbench.text.env.settings import TextSettings
from dialogbench.tree.env.settings import TreeSettings
from dialogbench.tree.learning.dqn import TreeDQNSettings
from dialogbench.tree.task import TreeTask
from scripts.reporting import table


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
    """A sentence for each of their presets."""
    return [
        f"For `{a}`, the preset `{name}` sets {listed(p)}" for a in algos for name, p in ALGORITHMS[a].presets.items()
    ]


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
        plain(ActSettings),
        "### The learners' defaults here",
        "The tables of the learners, below, give their defaults with the flat network under `convlab2`. "
        "[The slot network](slots.md) is the default, and these replace them:",
        *(f"`{algo}` has {listed(own)}" for algo, own in SLOTS.items()),
        "`noise`, `train_noise`, `train_users`, a `reticent` or `mixed` user, and the preset `noisy` each add these:",
        *(f"`{algo}` has {listed(own)}" for algo, own in SLOTS_WHEN_HARD.items()),
        *(f"For such users without noise, `{algo}` has {listed(own)}" for algo, own in WITHOUT_NOISE.items()),
        "With the flat network under `grounded`:",
        *(
            f"`{algo}` has {listed(own)}"
            for algo in ActTask.algorithms
            if (own := ActTask.learner_defaults("town", algo, {"network": "mlp"}))
        ),
        "With `reward=evaluator`, `user` or `convlab3`, `reward_unit` is 40. Under `convlab2`, the last adds these:",
        *(f"`{algo}` has {listed(own)}" for algo, own in WITH_CONVLAB3.items()),
        "## Language models",
        "These are `db.LLM`'s, and not a run's. [Language-model agents](agents.md) says what they are for.",
        plain(ModelSettings),
        "## The tasks `ferries`, `retail` and `service`",
        plain(ServiceSettings),
        "## The task `tree`",
        plain(TreeSettings),
        "Here `dqn` has these settings too:",
        plain(TreeDQNSettings, without=DQNSettings),
        "It has other defaults: " + listed(TreeTask.learner_defaults("tree", "dqn", {})),
        "The preset `reference` sets " + listed(TreeTask.presets["reference"]),
        "## The task `text`",
        plain(TextSettings),
        "`horizon` is unused here. For `text_sl`, a pretrained model lowers the default `lr`, to suit its layout.",
        side_by_side("text_sl", "text_rl"),
        *presets("text_sl", "text_rl"),
        *(part for name, task in (("msmtc", CoverageTask), ("cn", NavigationTask)) for part in team_task(name, task)),
        "## Q-learning",
        f"For `dqn`, `steps` defaults to {ActTask.learner_defaults('custom', 'dqn', {'network': 'mlp'})['steps']} "
        "in `custom` with the flat network. "
        "For double DQN without the Munchausen bonus, set `munchausen=0` and `double=True`. "
        "With the flat network, the preset `noisy` suits a user who is misheard, with `init` from a run without noise.",
        side_by_side("dqn", "dqfd"),
        "## Cloning and policy gradients",
        "For `mle`, `steps` counts examples. `ppo` and `gdpl` have the preset `noisy`. `gdpl` also has `published`, "
        "which is its clipped reward alone, and `learned`, which sets " + listed(ALGORITHMS["gdpl"].presets["learned"]),
        side_by_side("mle", "pg", "ppo", "gdpl"),
        "## Both sides together",
        "`steps` counts exchanges. The presets are [the baselines](pairs.md#methods).",
        side_by_side("madpl", "crl", "iterdpl"),
        "## Teams",
        side_by_side("tom2c"),
        sep="\n\n",
    )
