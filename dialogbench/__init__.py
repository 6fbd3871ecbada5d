"""A notebook-first workbench for training and comparing agents that talk.

The names in `__all__` are the public interface. Each is imported on first use, so importing the package is quick.
"""

__version__ = "0.3.0"

from typing import Any

from dialogbench.api.registry import register_built_ins as _register_built_ins
from dialogbench.core.files import uncollected as _uncollected

_PUBLIC = _register_built_ins()
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'dialogbench' has no attribute {name!r}")
    with _uncollected():  # importing torch is much like reading a corpus
        return _PUBLIC[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
