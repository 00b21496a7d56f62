"""Hangs once, resumes from its checkpoint, and ends with the weights of an unbroken run.

safelaunch --devices 2 --restarts 1 examples/resume.py --hang-in-epoch 2
"""

import argparse
import hashlib
import os

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from train import Classifier, loaders


class HangOnce(L.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_start(self, trainer, module, batch, index):
        first_attempt = os.environ.get("SAFELAUNCH_RESTART_COUNT", "0") == "0"
        due = first_attempt and (trainer.current_epoch, index) == (self.epoch, 3)
        if due and trainer.global_rank == 1:
            trainer.strategy.barrier()  # which no other rank calls


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--hang-in-epoch", type=int)
    parser.add_argument("--folder", default="lightning_logs/resume")
    args = parser.parse_args()

    L.seed_everything(0)
    model = Classifier()
    checkpoints = ModelCheckpoint(args.folder, "latest", enable_version_counter=False)
    trainer = L.Trainer(
        max_epochs=4, logger=False, callbacks=[checkpoints, HangOnce(args.hang_in_epoch)]
    )
    # Resume whenever there is a checkpoint: after a restart, a requeue, or a new submission.
    latest = os.path.join(args.folder, "latest.ckpt")
    trainer.fit(model, loaders()[0], ckpt_path=latest if os.path.exists(latest) else None)
    if trainer.is_global_zero:
        weights = str([parameter.tolist() for parameter in model.parameters()])
        print("weights:", hashlib.sha256(weights.encode()).hexdigest()[:16])


if __name__ == "__main__":
    main()
