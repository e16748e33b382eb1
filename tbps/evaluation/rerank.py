from tbps.evaluation.table import rerank, visual_neighbours  # noqa: F401  MOVED
