# No logger. The run folder still gets metrics.json.
{}
