"""The link between a job's supervisors, over which they pool their evidence for one verdict."""
