"""What `fit` does to the model and the data before a method runs, and undoes after."""
