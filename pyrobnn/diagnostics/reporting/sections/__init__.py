"""The report's sections. Every module here is one, and is found without being listed.

A module has `ORDER`, its place on the page, and `build(evidence)`, which returns a `Section`,
or `None` if it has nothing to show for these posteriors.
"""
