"""A notebook-first workbench for training and comparing agents that talk.

The names in `__all__` are the public interface. Each is imported on first use, so importing the package is quick.
"""

__version__ = "0.2.0"

from importlib import import_module
from typing import Any

from gymnasium import register as _register

from dialogbench.core.files import uncollected as _uncollected
from dialogbench.api.registry import register_built_ins as _register_built_ins

_register_built_ins()

_HOMES = {
    "acts.agents.model_training": ["chat_tokenizer", "episodes", "export_chats"],
    "acts.data.drafting": ["draft_schema"],
    "acts.learning.madpl": ["CRL", "MADPL", "IterDPL"],
    "acts.task.checking": ["check"],
    "acts.task.convlab2": ["export_convlab2"],
    "algos.dqfd": ["DQfD"],
    "algos.dqn": ["DQN"],
    "algos.gdpl": ["GDPL"],
    "algos.learner": ["Learner", "LearnerSettings", "Phase", "Rollout"],
    "algos.mle": ["MLE"],
    "algos.pg": ["PG"],
    "algos.ppo": ["PPO"],
    "api.evaluate": ["evaluate", "make", "responder", "score"],
    "api.gym_ids": ["make_pettingzoo"],
    "api.studies.benchmark_report": ["benchmark", "verify"],
    "api.studies.compare": ["compare"],
    "api.studies.crossplay_report": ["crossplay"],
    "api.train": ["train"],
    "api.workbench": ["explore"],
    "core.errors": ["DialogbenchError"],
    "runs.run": ["Run", "load"],
    "runs.task": ["Task", "register_task"],
    "talk.llm": ["LLM"],
    "teams.learning.tom2c": ["ToM2C"],
    "text.task.models": ["export_model"],
    "tree.task": ["check_graph"],
    "views.curves": ["LiveCurves", "plot_curves"],
    "views.failures": ["plot_failures"],
    "views.report": ["show"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)

# An id's version stands for its protocol, and never changes its meaning.
_IDS: dict[str, dict[str, str]] = {
    f"{_world}-{_version}": {"task": _world.lower(), "protocol": _protocol}
    for _world in ("Town", "MultiWOZ", "SGD", "Custom")
    for _version, _protocol in (("v1", "strict"), ("v2", "grounded"))
}
_IDS |= {"MultiWOZConvLab2-v1": {"task": "multiwoz", "protocol": "convlab2"}, "Tree-v1": {"task": "tree"}}
for _name, _settings in _IDS.items():
    _register(
        f"dialogbench/{_name}",
        entry_point="dialogbench.api.gym_ids:single",
        vector_entry_point="dialogbench.api.gym_ids:vector",
        kwargs=_settings,
    )


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dialogbench' has no attribute {name!r}")
    with _uncollected():  # importing torch is much like reading a corpus
        return getattr(import_module(f"dialogbench.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
