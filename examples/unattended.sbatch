#!/bin/bash
# Trains on three nodes, keeps one spare, and goes on after hangs, crashes, dead nodes and the
# time limit.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
# Keep the job when a node goes down.
#SBATCH --no-kill
# Keep the log when the job is requeued.
#SBATCH --open-mode=append

# The script must resume from its last checkpoint. If it needs a flag for that, add
# --resume-args "--resume". Name whom to notify in your own safelaunch.toml.
exec safelaunch --nodes 3 --devices auto --restarts 10 --requeue 7 train.py "$@"
