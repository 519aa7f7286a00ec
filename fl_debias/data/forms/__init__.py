"""A file for each form of data. Start reading at base.py."""
