#!/bin/bash
# Trains on three nodes, keeps one spare, and goes on after hangs, crashes and dead nodes.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --time=24:00:00
# Keep the job when a node goes down.
#SBATCH --no-kill
# Submit it once for each day that it needs. The copies then run one after another.
#SBATCH --dependency=singleton
#SBATCH --open-mode=append

# The script must resume from its last checkpoint. Name whom to tell in your own safelaunch.toml.
exec safelaunch --nodes 3 --restarts 10 --requeue 2 train.py "$@"
