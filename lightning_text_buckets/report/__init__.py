"""What a training split looks like, and what each policy would make of it."""
