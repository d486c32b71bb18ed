"""A fine-tuned Hugging Face sentiment classifier, made Bayesian after the fact on SST-2.

    PYROBNN_DATA=DIR python examples/text_classifier.py    # needs the "examples" extra

DIR/sst2 holds train.tsv.gz and dev.tsv.gz: a sentence, a tab and a label on each line.
"""

import csv
import os

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pyrobnn as pb

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
net = AutoModelForSequenceClassification.from_pretrained(NAME)


def read(part, rows):
    path = f"{os.environ['PYROBNN_DATA']}/sst2/{part}.tsv.gz"
    table = pd.read_csv(path, sep="\t", names=["text", "label"], quoting=csv.QUOTE_NONE)
    table = table.sample(rows, random_state=0)
    tokens = tokenizer(list(table.text), padding=True, max_length=40, truncation=True)
    x = {key: torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask")}
    return x, torch.tensor(table.label.to_numpy())


train, test = read("train", 1000), read("dev", 400)

model = pb.BNN(net, pb.LastLayer(), likelihood=pb.Categorical())
post = pb.fit(model, train, pb.Laplace(), pretrained=True)
prediction = post.predict(test[0])
print("NLL:", -prediction.log_prob(test[1]).mean().item())
doubtful = prediction.mutual_information.argmax()

print("Most doubtful:", tokenizer.decode(test[0]["input_ids"][doubtful], skip_special_tokens=True))
with torch.no_grad():
    plain = net.eval()(**test[0]).logits
print("NLL of the plain network:", torch.nn.functional.cross_entropy(plain, test[1]).item())
