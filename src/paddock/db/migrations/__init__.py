"""Alembic migrations. Every head in `versions` is applied when the database is opened."""
