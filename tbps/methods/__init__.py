"""The built-in methods. Each module here is one value of `--method`, and `settings.options` holds their settings."""
