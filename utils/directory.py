from tbps.utils.directory import check_exists, check_file, makedir, write_json

__all__ = ["check_exists", "check_file", "makedir", "write_json"]
