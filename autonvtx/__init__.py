"""A labelled profiler timeline of the training steps you ask for."""

__version__ = "0.1.0"
__all__ = ["annotate", "install", "uninstall"]


def __getattr__(name: str) -> object:
    # Lazy, because every Python child of a job imports this package.
    if name in __all__:
        return getattr(__import__("autonvtx.agent.runtime.api", fromlist=[name]), name)
    raise AttributeError(f"module 'autonvtx' has no attribute {name!r}")
