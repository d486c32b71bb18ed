"""What every method that collects draws shares."""
