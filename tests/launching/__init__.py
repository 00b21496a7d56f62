"""Starting a job: options, plans, addresses, other launchers and the doctor."""
