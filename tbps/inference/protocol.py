from tbps.inference.encoder import Arrays, EmbeddedFiles, ModelRecord  # noqa: F401  MOVED
from tbps.inference.encoder import BaseEncoder as Embedder  # noqa: F401  MOVED
from tbps.inference.encoder import BaseEncoder as ImageEncoder  # noqa: F401  MOVED
from tbps.inference.reranking import Candidates, Reranker  # noqa: F401  MOVED
