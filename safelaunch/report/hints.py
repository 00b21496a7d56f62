"""Known mistakes, by the libraries and the text on a stack. They shape advice, and nothing else."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from ..explain import stacks
from ..model import Error, Stack

Hint = tuple[str, str, str]  # a pattern to search for in a sketch, what is likely, and the fix


def sketch(*several: Stack) -> str:
    """A line of `file:function` for each library frame, and the text of the user's own line.

    The library's function that the user's code has called stands there again, after `called `.
    """
    lines = []
    for stack in several:
        frames = [frame for frame in stack if not stacks.is_users(frame)]
        lines += [f"{frame.file}:{frame.function}" for frame in frames]
        inner = list(itertools.takewhile(lambda frame: not stacks.is_users(frame), stack))
        lines += [f"called {frame.file}:{frame.function}" for frame in inner[-2:]]
        lines += [line.text] if (line := stacks.users_frame(stack)) else []
    return "\n".join(lines)


def _search(hints: Sequence[Hint], *texts: str) -> tuple[str, str] | None:
    return next((h[1:] for h in hints if all(re.search(h[0], t, re.M) for t in texts)), None)


def find(hints: Sequence[Hint], *several: Stack) -> tuple[str, str] | None:
    return _search(hints, sketch(*several))


def find_in_both(ours: Stack, theirs: Stack) -> tuple[str, str] | None:
    return _search(_ON_BOTH_SIDES, sketch(ours), sketch(theirs))


def for_error(error: Error) -> tuple[str, str] | None:
    return _search(_ERRORS, f"{error.text}\n{sketch(error.stack)}")


def how_to_even_out(stack: Stack, is_training: bool) -> str:
    text = sketch(stack)
    if "lightning" in text:
        limit = "limit_val_batches" if "evaluation_loop" in text else "limit_train_batches"
        return f": split the data evenly, or set the Trainer's {limit} to the smallest count."
    if "/transformers/" in text:
        return ": split the data evenly, or set max_steps and let the data repeat."
    if is_training and "/fsdp/" not in text:
        return ", as a DistributedSampler does; or train inside model.join()."
    return ", as a DistributedSampler does; or pad the shorter ones with dummy batches."


SKIP_TOGETHER = (
    "skip a batch on all ranks or on none: all_reduce the decision, or multiply the model's output "
    "by zero and run backward on that. A fresh zero never reaches DDP."
)

SAME_ITEMS = (
    "let every rank loop over the same items, the same number of times: agree on them before the "
    "loop, and pass an empty value for an item that a rank lacks."
)

# fmt: off
HIDDEN_COLLECTIVES = (
    (r"lightning.*/signal_connector\.py:",
     "Lightning's signal handler makes a collective call, and the signal found the ranks at "
     "different points of a step.",
     "save checkpoints at intervals, and resume from the last (--restarts)."),
    (r"lightning.*:on_exception$",
     "some ranks have raised an error, and their on_exception hook saves a checkpoint, which "
     "needs every rank.",
     "mend that error, and do not save on an exception (save_on_exception=False)."),
    (r"/fabric\.py:(save|load)$",
     "fabric.save() and load() end in a barrier, and only some ranks call them.",
     "call them on every rank: Fabric itself lets only rank 0 write."),
    (r"^called .*lightning.*:save_checkpoint$",
     "save_checkpoint() ends in a barrier, and only some ranks call it.",
     "call it on every rank: Lightning itself lets only rank 0 write."),
    (r"^called .*lightning.*:log_dir$",
     "trainer.log_dir is a broadcast, and only some ranks read it.",
     "read it on every rank, outside the rank test, and keep the value."),
    (r"logger_connector/result\.py:(?s:.*)/callbacks/progress/",
     "the progress bar runs on rank 0 alone. To show a value that is logged with sync_dist=True it "
     "reduces that value, while the other ranks have gone on to another collective.",
     "pass enable_progress_bar=False; or read trainer.callback_metrics on every rank before that "
     "other collective."),
    (r"^called .*lightning.*:(callback|logged|progress_bar)_metrics$",
     "reading the Trainer's metrics reduces those that are logged with sync_dist=True, and only "
     "some ranks read them.",
     "read them on every rank, outside the rank test, and keep the values."),
    (r"logger_connector/result\.py:",
     "self.log(..., sync_dist=True) is a collective, and only some ranks log that key.",
     "log it on every rank; or pass rank_zero_only=True and leave out sync_dist."),
    (r"/torchmetrics/.*:forward$",
     "with dist_sync_on_step=True each call of a metric gathers from all ranks, and only some "
     "call it.",
     "call it on every rank, or leave dist_sync_on_step out."),
    (r"/torchmetrics/",
     "a metric's compute() gathers from all ranks, and only some call it.",
     "call compute() on every rank, or build the metric with sync_on_compute=False."),
    (r"^called .*lightning.*/trainer\.py:(test|validate|predict)$",
     "trainer.test(), validate() and predict() need every rank, and only some call them.",
     "call it on every rank; or call destroy_process_group(), and use a Trainer with devices=1."),
    (r":(new_group|split_group)$",
     "making a group or a DeviceMesh needs every rank, and only some do it.",
     "make every group on every rank, members or not, in the same order."),
    (r"/checkpoint/state_dict_(saver|loader)\.py:",
     "a distributed checkpoint needs every rank, and only some save or load it.",
     "call it on every rank: each has its own part. For a subgroup pass its process_group, and for "
     "one rank no_dist=True."),
    (r":consolidate_state_dict$",
     "consolidate_state_dict() gathers from all ranks, and only some call it.",
     "call it on every rank, and then state_dict() on one."),
    (r":full_tensor$",
     "full_tensor() gathers from all ranks, and only some call it.",
     "call it on every rank, and use the result on one."),
    (r":set_(model_|optimizer_)?state_dict$",
     "loading into a sharded model needs every rank, and only some call it or have weights to "
     "load.",
     "call it on every rank. If only rank 0 has read the checkpoint, pass "
     "StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)."),
    (r":(\w*state_dict|save_state|load_state|save_model|_save_checkpoint|summon_full_params)$",
     "saving a sharded model gathers from all ranks, and only some do it.",
     "call it on every rank, outside the rank test, and write on one."),
    (r":_?clip_grad\w*$",
     "clipping sharded gradients reduces their norm, and only some ranks do it.",
     "clip on every rank, in the same steps."),
    (r"^called .*/transformers/trainer\w*\.py:(evaluate|predict|log)$",
     "the Trainer's evaluate() and predict() gather from all ranks, and only some call them.",
     "call them on every rank, and use the result on one."),
    (r"/generation/utils\.py:",
     "generate() runs a model whose forward pass needs every rank, and only some run it.",
     "call it on every rank, with synced_gpus=True."),
    (r"/distributed/fsdp/",
     "under FSDP each wrapped module gathers its weights from all ranks, and only some ranks run "
     "that module.",
     "run the model, and each wrapped part of it, on every rank: with a dummy input if need be."),
    (r"/nn/modules/_functions\.py:",
     "SyncBatchNorm gathers from all ranks while it trains, and only some run it.",
     "run it on every rank. To evaluate on one, call model.eval() first, and run model.module."),
    (r"/nn/parallel/distributed\.py:__init__$",
     "wrapping a model in DistributedDataParallel needs every rank, and only some do it.",
     "wrap it on every rank, in the same order."),
    (r"/nn/parallel/distributed\.py:forward$",
     "DDP's forward pass is a collective too, since it broadcasts buffers such as BatchNorm's, and "
     "only some ranks run it.",
     "on one rank alone, run model.module(...) under torch.no_grad(); or run it on every rank."),
    (r"/distributed/tensor/",
     "an operation on a DTensor may be a collective, even to print it, and only some ranks do it.",
     "do it on every rank, or use to_local()."),
    (r":(local_)?main_process_first$",
     "main_process_first() holds a barrier, and only some ranks enter it.",
     "enter it on every rank, outside the rank test."),
    (r"^called .*/accelerate/.*:(wait_for_everyone|gather\w*|reduce|pad_across_processes)$",
     "that call of Accelerate's needs every rank, and only some make it.",
     "call it on every rank, outside the test, and use the result on the main process."),
    (r"/callbacks/(model_checkpoint|early_stopping)\.py:",
     "",
     "make every rank log the same keys and issue the same collectives. Log a value that a "
     "callback monitors on every rank, with sync_dist=True."),
)

_ON_BOTH_SIDES = (
    (r":(new_group|split_group)$",
     "the ranks make different groups, or make them in different orders. torch numbers groups as "
     "they are made, so their numbers no longer agree.",
     "make every group and DeviceMesh on every rank, members or not, in the same order."),
    (r"logger_connector/result\.py:",
     "each key that is logged with sync_dist=True is a collective, and the ranks log different "
     "keys, or log them in different orders.",
     "log the same keys in the same order on every rank, or leave out sync_dist."),
    (r"/torchmetrics/",
     "the ranks compute different metrics, or a metric has had no update() on some rank, whose "
     "state then has another shape or type.",
     "update and compute the same metrics, in the same order, on every rank."),
    (r"/distributed/fsdp/",
     "under FSDP each wrapped module is a collective, and the ranks run different ones: an expert, "
     "a tower or a layer that some skip.",
     "run every wrapped module on every rank, with a dummy input if need be, and add its output "
     "times zero to the loss. Or wrap only the module that holds them all."),
)

UNEVEN_LOOPS = (
    (r"/generation/utils\.py:",
     "generate() has finished sooner on some ranks, and the model's forward pass needs them all.",
     "pass synced_gpus=True to generate(), and give every rank the same number of batches."),
)

_UNEQUAL = "the ranks pass tensors of different shapes or types."
UNEQUAL_SIZES = (
    (r"/accelerate/", _UNEQUAL,
     "pad them to the same shape first, with accelerator.pad_across_processes(); or use "
     "gather_object()."),
    (r"/distributed/tensor/|/_functional_collectives\.py:",
     "a tensor is sharded unevenly, and the ranks work out different global shapes from their "
     "local ones.",
     "pad that dimension until the mesh divides it; or keep the global shape, with "
     "use_local_output=False or DTensor.from_local(..., shape=, stride=)."),
    (r"/torch/(autograd|nn/parallel)/",
     "the ranks' models differ, in their parameters, their buffers or which of them train.",
     "build and freeze the model alike on every rank, before it is wrapped."),
    (r":broadcast$", _UNEQUAL,
     "broadcast the shape first, and let every rank make a tensor of the same shape and type; or "
     "use broadcast_object_list()."),
    ("", _UNEQUAL,
     "pad them to the same shape and type on every rank; to gather uneven ones, use "
     "all_gather_object()."),
)

_ERRORS = (
    (r"Expected to have finished reduction|not used in producing the loss",
     "in the step before, some parameters got no gradient on that rank. So it left out DDP's "
     "all-reduce, which the other ranks expect.",
     "pass find_unused_parameters=True to DDP (in Lightning, strategy="
     '"ddp_find_unused_parameters_true"), or freeze those parameters. With --debug, torch names '
     "them."),
    (r"mark(ed)? (a variable|as) ready",
     "a parameter takes part in two backward passes of one step, as under reentrant gradient "
     "checkpointing.",
     "pass use_reentrant=False to checkpoint(), or static_graph=True to DDP."),
    (r"DDP expects same model|appears not to match (sizes|strides)",
     "the ranks have built different models.",
     "build and freeze the model alike on every rank, from the same settings and seed."),
    (r"Invalid mt19937 state|:_tensor_to_object$|allocate more than 1EB",
     "it received the data of another call: some rank has made a collective that the others have "
     "not, such as a forward pass through DDP or a pass over a prepared DataLoader.",
     "see the lines of the other ranks above, and make that call on every rank."),
    (r"Duplicate GPU detected",
     "two ranks use one GPU.",
     'call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective.'),
)

SILENT_PEER = (
    r"/(socket|ssl)\.py:|\.(recv|accept|connect)\w*\(",
    "a network peer does not answer; compute nodes often have no internet.",
    "set a timeout on the call, or fetch beforehand and run offline (HF_HUB_OFFLINE=1, "
    "WANDB_MODE=offline).")

BLOCKERS = (
    (r"\b(input|getpass)\b|stdin|:prompt$|:_?login$",
     "it waits at a prompt that nobody can answer.",
     "give the answer beforehand, in a variable (WANDB_API_KEY, HF_TOKEN) or a file."),
    (r"file_baton|filelock|\b(flock|lockf)\(|lock\w*\.(exists|is_file)|exists\(.*lock",
     "it waits for a lock file, perhaps a stale one that a killed run left behind.",
     "check that nothing holds the lock, then delete the file (for extensions, under "
     "~/.cache/torch_extensions)."),
    (r"/queues?\.py:(get|put|join)$",
     "the thread or process at the other end of a queue has ended or is stuck.",
     "let that side always send an end marker, and give get() a timeout."),
    (r"/subprocess\.py:|os\.system\(",
     "a subprocess waits, for input or on a full pipe.",
     "give it stdin=DEVNULL and a timeout, and read its output with communicate()."),
    SILENT_PEER,
    (r"\bsleep\(",
     "it sleeps, or polls for what does not come, such as the removal of a stale lock file.",
     "see what it waits for, and give it a deadline. If the wait is meant, raise "
     "--stall-timeout."),
    (r"/concurrent/futures/_base\.py:result$(?s:.*)/concurrent/futures/thread\.py:",
     "a task of a thread pool waits for another task, for which no thread may be free.",
     "give that task a pool of its own, or call its function directly."),
    (r"/concurrent/futures/thread\.py:",
     "a task of a thread pool is stuck, at the line above.",
     "see what that line waits for, and wait for results with a timeout."),
    (r"/multiprocessing/(pool|connection|popen_fork)|/concurrent/",
     "a worker process or thread is stuck; a fork while a lock is held does that.",
     "start pools with the spawn method, and wait for results with a timeout."),
    (r"(?i)lock|mutex|acquire|/threading\.py:",
     "it waits for a lock, event or thread that nothing will release.",
     "find who holds it, and wait with a timeout."),
)
# fmt: on
