"""Signs of life, and the rule for ending a job."""
