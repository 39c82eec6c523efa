"""All that is particular to one kind of corpus. Each task is one file."""
