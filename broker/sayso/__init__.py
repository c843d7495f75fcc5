"""Sayso's core, which knows no wire format. The names here are the public API, for those who write handlers."""

TYPE_CHECKING = False  # `sayso stdio` starts in less time than importing `typing` would add.
if TYPE_CHECKING:
    from sayso.api import Context, ToolError, context, contract

__all__ = ["Context", "ToolError", "context", "contract"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'sayso' has no attribute '{name}'")
    from sayso import api

    return getattr(api, name)
