"""From the labels that a file has to class numbers and scores."""
