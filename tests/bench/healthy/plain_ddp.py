"""Plain DDP, with an average of the weights, validation, checkpoints and early stopping."""

import argparse
import copy
import math

import helpers
import torch
import torch.distributed as dist
from helpers import Meter, log
from torch.nn.parallel import DistributedDataParallel


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--log-interval", type=int, default=4)
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--mixup", action="store_true")
    parser.add_argument("--patience", type=int, default=5)
    parser.add_argument("--output", default="output")
    return parser.parse_args()


def learning_rate(args, step, total):
    if step < 5:
        return args.lr * (step + 1) / 5
    return args.lr * 0.5 * (1 + math.cos(math.pi * step / total))


def update_average(average, model):
    with torch.no_grad():
        for old, new in zip(average.parameters(), model.parameters()):
            old.lerp_(new, 0.1)


def share_batch_norm_statistics(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            dist.all_reduce(buffer)
            buffer /= dist.get_world_size()


def train_one_epoch(epoch, model, average, loader, optimizer, args):
    model.train()
    losses = Meter()
    for index, batch in enumerate(loader):
        step = epoch * len(loader) + index
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(args, step, args.epochs * len(loader))
        points, labels = batch["points"], batch["labels"]
        if args.mixup:
            points = (points + points.flip(0)) / 2
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        if args.clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        update_average(average, model.module)
        losses.update(loss.item(), len(labels))
        if index % args.log_interval == 0 or index == len(loader) - 1:
            reduced = helpers.reduce_mean(loss)
            if helpers.is_main_process():
                print(f"epoch {epoch} [{index}/{len(loader)}] loss {reduced:.3f}")
    losses.synchronize()
    return losses.mean


def validate(model, loader):
    model.eval()
    accuracy = Meter()
    with torch.no_grad():
        for batch in loader:
            correct = (model(batch["points"]).argmax(1) == batch["labels"]).float().mean()
            accuracy.update(helpers.reduce_mean(correct), len(batch["labels"]))
    return accuracy.mean


def save_checkpoint(model, epoch, is_best, args):
    if helpers.is_main_process():
        state = {"epoch": epoch, "model": model.module.state_dict()}
        torch.save(state, f"{args.output}/last.pt")
        if is_best:
            torch.save(state, f"{args.output}/best.pt")
    helpers.synchronize()


def main():
    args = parse_arguments()
    dist.init_process_group("gloo")
    args = helpers.broadcast_settings(args)
    torch.manual_seed(0)
    helpers.prepare_folder(args.output)
    net = helpers.Classifier(with_batch_norm=True)
    average = copy.deepcopy(net)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    train_loader, val_loader = helpers.make_loader(240, 1), helpers.make_loader(96, 2)
    best, bad_epochs = 0.0, 0
    for epoch in range(args.epochs):
        train_loader.sampler.set_epoch(epoch)
        loss = train_one_epoch(epoch, model, average, train_loader, optimizer, args)
        share_batch_norm_statistics(net)
        accuracy = validate(net, val_loader)
        log(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.3f}")
        helpers.append_record(f"{args.output}/summary.jsonl", {"epoch": epoch, "top1": accuracy})
        save_checkpoint(model, epoch, accuracy > best, args)
        bad_epochs = 0 if accuracy > best else bad_epochs + 1
        best = max(best, accuracy)
        if bad_epochs > args.patience:
            log("stopping early")
            break
    log(f"best accuracy {best:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
