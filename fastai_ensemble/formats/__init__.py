"""File formats: plain data in and out."""
