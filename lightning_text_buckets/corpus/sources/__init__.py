"""Gets a corpus's bytes: from files, archives and URLs."""
