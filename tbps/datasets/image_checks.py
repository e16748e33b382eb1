from tbps.datasets.scan import MANY_IMAGES  # noqa: F401  MOVED
from tbps.datasets.scan import perceptual_hashes as picture_looks  # noqa: F401  MOVED

__import__("sys").modules[__name__] = _scan = __import__("sys").modules["tbps.datasets.scan"]  # for tests that patch it
_scan.picture_looks = picture_looks  # type: ignore[attr-defined]
