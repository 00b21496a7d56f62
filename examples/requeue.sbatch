#!/bin/bash
# 90 s before the time limit, Lightning saves a checkpoint and requeues the job, which resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append

# B: signals only this shell, so exec puts safelaunch in its place.
exec safelaunch examples/train.py "$@"
