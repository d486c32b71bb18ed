"""What long work needs: workers, checkpoints, progress bars and memory limits."""
