"""The forms of a posterior, one to a file."""
