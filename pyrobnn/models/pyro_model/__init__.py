"""Any Pyro model with one observed site, in the shape of a `BNN`."""
