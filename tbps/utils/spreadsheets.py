from tbps.utils.directory import as_text, csv_bytes  # noqa: F401  MOVED
