"""An earlier import path, kept for programs that use it."""

from typing import Any

from tbps.api.index import Index
from tbps.search.items import Match
from tbps.search.query import check_query
from tbps.search.ranking import first_stage, shortlist
from tbps.search.searcher import SHORTLIST
from tbps.search.store import Store

__all__ = ["SHORTLIST", "Index", "Match", "best_rows", "check_query"]


def best_rows(store: Store, embedding: Any, how_many: int) -> tuple[Any, Any]:
    """`first_stage` and `shortlist` on tensors: the rows with the highest dot products, and those products."""
    import torch

    scores, in_use = first_stage(store, embedding.numpy())
    rows = shortlist(scores, min(how_many, in_use))
    return torch.from_numpy(rows), torch.from_numpy(scores[rows])
