"""What a posterior says about its data: baselines to beat, which inputs matter, and how."""
