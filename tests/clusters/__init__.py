"""Jobs on several nodes, most of them on a real Slurm."""
