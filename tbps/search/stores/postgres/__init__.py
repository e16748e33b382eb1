"""An index in PostgreSQL with pgvector, which several machines can fill and search at once."""
