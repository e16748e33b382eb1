"""PostgreSQL beside the folder's exact scan, on a million vectors that are made from real features.

--features is an .npz file whose arrays `images` and `sentences` are one model's embeddings, with a row for each.
"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import A_CROP, ROOT, seconds
from tbps.inference.encoder import ModelRecord
from tbps.search.indexing.forgetting import forget
from tbps.search.records import File, Filter, IndexInfo
from tbps.search.stores import create_store, open_store
from tbps.search.stores.store import Store

SIZES = (100_000, 1_000_000)
BLOCK = 50_000
FIRST_SECOND = 1_700_000_000
QUERIES = 40
BEST = 20


def made_vectors(real: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Each is a real one with a part of another, so that they keep the real mean and covariance, and none is a copy."""
    mean = real.mean(0)
    first, second = generator.integers(len(real), size=(2, count))
    angle = generator.uniform(0.3, np.pi / 4, (count, 1)).astype(np.float32)
    vectors = mean + np.cos(angle) * (real[first] - mean) + np.sin(angle) * (real[second] - mean)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@contextmanager
def _database(folder: Path) -> Iterator[str]:
    script = ["bash", str(ROOT / "scripts/postgres.sh")]
    try:
        yield subprocess.check_output([*script, "start", folder], text=True).strip()
    finally:
        subprocess.run([*script, "stop", folder], check=True)


def _race(exact: Store, database: Store, queries: np.ndarray, where: Filter) -> dict[str, float]:
    times = (list[float](), list[float]())
    shares = []
    for query in [queries[-1], *queries]:
        found = []
        for store, own in zip((exact, database), times, strict=True):
            started = time.perf_counter()
            found.append({match.number for match in store.nearest(query, BEST, where)})
            own.append(time.perf_counter() - started)
        shares.append(len(found[0] & found[1]) / len(found[0]))
    folder, postgres = (statistics.median(own[1:]) for own in times)
    return {"recall": float(np.mean(shares[1:])), "folder": folder, "postgres": postgres, "ratio": folder / postgres}


def database_search(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Median seconds for the best 20. The items come from ten cameras in turn, one each second."""
    real = np.load(flags["features"])
    generator = np.random.default_rng(0)
    results = dict[str, Any]()
    images = real["images"]
    sentences = generator.permutation(real["sentences"])[:QUERIES]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as data, _database(Path(data)) as url:
        info = IndexInfo(folder, ModelRecord({}, "", "", {"embedding": [images.shape[1]]}, {}))
        places = (f"{folder}/index", url)
        loading = 0.0
        stores = [create_store(place, Path(folder), info) for place in places]
        for start in range(0, SIZES[-1], BLOCK):
            numbers = range(start, start + BLOCK)
            vectors = made_vectors(images, BLOCK, generator)
            files = {File(b"camera_%d/%d.jpg" % (n % 10, n), n, 1, 1, n, FIRST_SECOND + n): A_CROP for n in numbers}
            for store in stores:
                started = time.perf_counter()
                with store.changing():
                    store.add(files, {"embedding": vectors})
            loading += time.perf_counter() - started
            if (size := start + BLOCK) in SIZES:
                exact, database = map(open_store, places)
                half = ((FIRST_SECOND + size / 2, np.inf),)
                filters = {"": Filter(), "one camera": Filter("camera_3"), "half the time": Filter("", half)}
                for name, where in (filters | {"both": Filter("camera_3", half)}).items():
                    results[f"{size:,} {name}"] = _race(exact, database, sentences, where)
                results[f"{size:,} by photo"] = _race(exact, database, images[:QUERIES], Filter())
        size_gb = sum(file.stat().st_size for file in Path(data, "data/base").rglob("*")) / 1e9
        forgetting = seconds(lambda: forget(url, 7))
    return results | {"seconds_to_load": loading, "gb": size_gb, "seconds_to_forget": forgetting}
