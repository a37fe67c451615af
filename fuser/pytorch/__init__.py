"""The backend behind `torch.compile(model, backend="fuser")`. `backend.py` lists its stages."""

from fuser.pytorch.programs import RegionError
from fuser.pytorch.reports import Report, report

__all__ = ["RegionError", "Report", "report"]
