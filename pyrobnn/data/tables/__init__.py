"""Tables: their columns as features, their splits, and what their rows leave unknown."""
