"""The HTML report: a page, the parts it is made of, and a file for each section."""
