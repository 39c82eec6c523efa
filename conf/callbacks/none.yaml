# No callback, and so no checkpoint.
{}
