"""Scaling a posterior's predictions to suit rows that it has not seen."""
