"""Panels for notebooks. Each calls only public functions, and shows the code for what was clicked."""

from nbkit.widgets._session import SessionPanel

__all__ = [
    "SessionPanel",
]
