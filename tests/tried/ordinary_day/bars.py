"""Run: safelaunch --devices 2 --log-ranks bars.py [all|nested|crash], or with --show-ranks 0."""

import logging
import os
import sys
import time

from tqdm import tqdm

rank = int(os.environ["RANK"])
logging.basicConfig(level=logging.INFO)
quiet = rank != 0 and "all" not in sys.argv
print(f"r{rank} terminal: {sys.stdout.isatty()}")
for epoch in tqdm(range(2), f"r{rank} epochs", disable=quiet or "nested" not in sys.argv):
    for step in tqdm(range(6), f"r{rank} epoch {epoch}", disable=quiet):
        time.sleep(0.12)
        if step == 2:
            tqdm.write(f"r{rank} wrote in epoch {epoch}")
        if step == 4 and rank == 1:
            logging.info("r%d logged in epoch %d", rank, epoch)
            if "crash" in sys.argv:
                print("r1 loads shard 7 ...", end="")
                raise OSError("shard 7 is damaged")
print(f"r{rank} saving ...", end="", flush=True)
time.sleep(1)
print(" done")
