from tests.disk import full_disk  # noqa: F401  MOVED
