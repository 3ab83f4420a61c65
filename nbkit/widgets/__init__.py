"""Panels for notebooks. Each calls only public functions, and shows the code for what was clicked."""

from nbkit.widgets._export import ExportPanel
from nbkit.widgets._model import ModelPanel
from nbkit.widgets._profile import ProfilePanel
from nbkit.widgets._session import SessionPanel
from nbkit.widgets._training import TrainingPanel
from nbkit.widgets._transfer import TransferPanel
from nbkit.widgets._weights import WeightsPanel
from nbkit.widgets._workbench import Workbench

__all__ = [
    "ExportPanel",
    "ModelPanel",
    "ProfilePanel",
    "SessionPanel",
    "TrainingPanel",
    "TransferPanel",
    "WeightsPanel",
    "Workbench",
]
