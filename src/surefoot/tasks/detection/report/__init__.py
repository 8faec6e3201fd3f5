"""A detector's tables, pictures and saved boxes."""
