"""The places where an index is kept: a folder, or a PostgreSQL database."""
