"""The HTML page, with its tables and charts."""
