"""What the commands do, and what they leave in a run's folder."""
