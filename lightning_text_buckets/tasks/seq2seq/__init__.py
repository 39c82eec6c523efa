"""Sources with their targets."""
