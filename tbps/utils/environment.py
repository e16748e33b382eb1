from tbps.utils.process import collect_garbage_rarely, describe_environment, environment, package_version  # noqa: F401  MOVED
