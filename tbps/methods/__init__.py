"""The built-in methods. Each module here is one value of `--method`, and `options` holds their settings."""
