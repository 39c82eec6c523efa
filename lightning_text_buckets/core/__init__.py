"""What a task is, and the parts that tasks are made of. The pipeline knows tasks by these types alone."""
