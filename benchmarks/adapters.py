"""LoRA on a bfloat16 base: plain, temperature-scaled, Laplace and IVON, on SST-2 and on text.

The causal task is SST-2's sentences, and its other domain is Python's documentation. Each fit runs
in a process of its own, whose peak memory is reported. Latency is in plain forward passes.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import torch
import transformers
from scipy.optimize import minimize_scalar
from timing import best_times, hardware, print_table
from torch.nn import functional as F

import pyrobnn as pb
from pyrobnn.diagnostics.scores.metrics import auroc, reliability
from pyrobnn.study.datasets.named import data_folder, python_sentences

MODELS = {"sst2": "distilbert/distilbert-base-uncased", "causal": "distilbert/distilgpt2"}
BATCH, TOKENS, EPOCHS = 16, 24, 3


class Task:
    def __init__(self, name, model, seed, rows):
        self.is_causal, self.model, self.seed = name == "causal", model or MODELS[name], seed
        self.likelihood = pb.NextToken() if self.is_causal else pb.Categorical()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        files = (next((data_folder(None) / "sst2").glob(f"*{p}*")) for p in ("train", "test"))
        train, test = (pd.read_csv(f, sep="\t", header=None, quoting=3) for f in files)
        train, held = train.sample(frac=1, random_state=seed), 48 if self.is_causal else 400
        self.train, self.valid = self.encode(train[:rows]), self.encode(train[rows:][: held // 2])
        self.test = self.encode(test.sample(held, random_state=0))
        self.other = self.encode(pd.DataFrame({0: python_sentences()[::20][:held], 1: 0}))

    def encode(self, table):
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        x = self.tokenizer(
            list(table[0]), max_length=TOKENS, return_token_type_ids=False, **options
        )
        words = x["input_ids"].masked_fill(x["attention_mask"] == 0, -100)
        return dict(x), words if self.is_causal else torch.tensor(table[1].to_numpy())

    def network(self, folder=None):
        torch.manual_seed(self.seed)
        kind = "CausalLM" if self.is_causal else "SequenceClassification"
        base = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            self.model, dtype=torch.bfloat16
        )
        if folder is not None:
            return peft.PeftModel.from_pretrained(base, folder)
        options = (
            {"task_type": "CAUSAL_LM"}
            if self.is_causal
            else {
                "target_modules": ["q_lin", "v_lin"],
                "modules_to_save": ["classifier"],
                "task_type": "SEQ_CLS",
            }
        )
        return peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, **options))

    def flat(self, values, y):
        """Keep one entry for each label that counts."""
        return (
            (values[:, :-1][y[:, 1:] >= 0], y[:, 1:][y[:, 1:] >= 0])
            if self.is_causal
            else (values, y)
        )

    def fine_tune(self, make):
        net, y = self.network().train(), self.train[1]
        batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(y)).split(BATCH)]
        optimizer = make([p for p in net.parameters() if p.requires_grad], len(batches))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for rows in batches:
            self.step(net, optimizer, rows)
            schedule.step()
        return net.eval(), optimizer

    def step(self, net, optimizer, rows):
        optimizer.zero_grad()
        x, y = self.train
        net(**{key: part[rows] for key, part in x.items()}, labels=y[rows]).loss.backward()
        optimizer.step()

    def adamw(self, weights, steps):
        return torch.optim.AdamW(weights, 1e-3)

    def ivon(self, weights, steps):
        return pb.optim.IVON(weights, num_data=int((self.train[1] >= 0).sum()), num_steps=steps)


def fit(task, method, folder):
    """Return the process's peak memory in MB."""
    quiet()
    if method == "Plain LoRA":
        task.fine_tune(task.adamw)[0].save_pretrained(folder / "plain")
    elif method == "IVON":
        net, optimizer = task.fine_tune(task.ivon)
        optimizer.posterior(net, likelihood=task.likelihood).save(folder / method)
    else:
        model = pb.BNN(task.network(folder / "plain"), likelihood=task.likelihood)
        valid = task.valid if "valid" in method else None
        pb.fit(model, task.train, pretrained=True, valid=valid, progress=False).save(
            folder / method
        )
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak too
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


@torch.no_grad()
def run(task, folder, pool):
    methods = ("Plain LoRA", "Laplace", "Laplace, valid=", "IVON")
    peaks = {method: pool.submit(fit, task, method, folder).result() for method in methods}
    net = task.network(folder / "plain").eval()
    logits, labels = task.flat(net(**task.valid[0]).logits.float(), task.valid[1])
    best = minimize_scalar(lambda f: F.cross_entropy(f * logits, labels).item(), bounds=(0.05, 3)).x

    def scaled(factor):
        return lambda x: ((factor * net(**x).logits.float()).softmax(-1), None)

    def ours(post):
        return lambda x: ((prediction := post.predict(x)).probs, prediction.mutual_information)

    contenders = {"Plain LoRA": scaled(1), "Temperature scaling": scaled(best)}
    contenders |= {method: ours(pb.load(folder / method, net)) for method in methods[1:]}
    few = {key: part[:8] for key, part in task.test[0].items()}
    times = best_times({name: lambda f=f: f(few) for name, f in contenders.items()}, 5)
    for name, predict in contenders.items():
        found = [predict(task.test[0]), *[predict(task.other[0]) for _ in range(task.is_causal)]]
        probs, labels = task.flat(found[0][0], task.test[1])
        apart = [np.nan, np.nan]
        for at in range(1 + (found[0][1] is not None)) if task.is_causal else ():
            doubts = (one[1] if at else torch.special.entr(one[0]).sum(-1) for one in found)
            counted = (y >= 0 for _, y in (task.test, task.other))
            apart[at] = auroc(
                *((d * c).sum(1) / c.sum(1) for d, c in zip(doubts, counted, strict=True))
            )
        file = folder / (name if name in methods[1:] else "plain/adapter_model.safetensors")
        scores = F.nll_loss(probs.log(), labels).item(), reliability(probs, labels).ece
        accuracy = (probs.argmax(1) == labels).float().mean().item()
        cost = times[name] / times["Plain LoRA"], peaks.get(name, peaks["Plain LoRA"])
        yield name, [*scores, accuracy, *apart, *cost, file.stat().st_size / 1e6]


def step_ratio(task):
    net, rows = task.network().train(), torch.arange(BATCH)
    weights = [p for p in net.parameters() if p.requires_grad]
    optimizers = {make: make(weights, 100) for make in (task.adamw, task.ivon)}
    times = best_times({m: lambda o=o: task.step(net, o, rows) for m, o in optimizers.items()}, 12)
    return times[task.ivon] / times[task.adamw]


def quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(MODELS))
    parser.add_argument("--model", help="Such as HuggingFaceTB/SmolLM2-135M-Instruct, for causal.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=480)
    options = parser.parse_args()
    quiet()
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    header = [
        "",
        "NLL",
        "ECE",
        "Accuracy",
        "AUROC, entropy",
        "AUROC, MI",
        "Latency",
        "Peak MB",
        "File MB",
    ]
    for name in options.tasks:
        runs = []
        for seed in range(options.seeds):
            task = Task(name, options.model, seed, options.rows)
            with tempfile.TemporaryDirectory() as folder:
                runs.append(dict(run(task, Path(folder), pool)))
        means = {method: np.mean([one[method] for one in runs], 0) for method in runs[0]}
        rows = (
            [
                m,
                *(
                    f"{v:.{d}f}".replace("nan", "")
                    for v, d in zip(values, (3, 3, 3, 2, 2, 1, 0, 1), strict=True)
                ),
            ]
            for m, values in means.items()
        )
        print_table(f"{task.model}; {hardware()}", header, rows)
        print(f"\nAn IVON step takes {step_ratio(task):.2f} AdamW steps.")
