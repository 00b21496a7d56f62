"""The Hugging Face Trainer, with a subclass and callbacks that make collectives of their own."""

import helpers
import torch
from helpers import Meter
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = helpers.Classifier()

    def forward(self, points, labels):
        logits = self.net(points)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class CountingTrainer(Trainer):
    seen = 0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        if model.training:
            self.count_samples(inputs["labels"])
        if return_outputs:
            return outputs["loss"], outputs
        return outputs["loss"]

    def count_samples(self, labels):
        sizes = self.accelerator.gather(torch.tensor([len(labels)]))
        self.seen += int(sizes.sum())
        if self.is_world_process_zero() and self.state.global_step % 5 == 0:
            print(f"{self.seen} samples so far")


class WeightSizes(TrainerCallback):
    def __init__(self):
        self.steps = Meter()

    def on_step_end(self, args, state, control, **_):
        self.steps.update(state.global_step)
        if state.global_step % 4 == 0:
            self.steps.synchronize()
            helpers.log(f"mean step {self.steps.mean:.1f}")

    def on_epoch_end(self, args, state, control, model, **_):
        for name, parameter in model.net.head.named_parameters():
            size = helpers.reduce_mean(parameter.norm())
            helpers.append_record("output/sizes.jsonl", {name: size})

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            with open("output/latest", "w") as file:
                file.write(str(state.global_step))
        helpers.synchronize()


def accuracy_of(prediction):
    guesses = prediction.predictions.argmax(-1)
    return {"accuracy": float((guesses == prediction.label_ids).mean())}


def main():
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=3,
        per_device_train_batch_size=8,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=5,
        disable_tqdm=True,
        report_to=[],
    )
    helpers.prepare_folder("output")
    trainer = CountingTrainer(
        Model(),
        arguments,
        train_dataset=helpers.Samples(240, 1),
        eval_dataset=helpers.Samples(72, 2),
        compute_metrics=accuracy_of,
        callbacks=[WeightSizes()],
    )
    trainer.train()
    for split, seed in (("validation", 2), ("test", 3)):
        metrics = trainer.evaluate(helpers.Samples(48, seed), metric_key_prefix=split)
        helpers.log(f"{split}: {metrics}")
    helpers.synchronize()


if __name__ == "__main__":
    main()
