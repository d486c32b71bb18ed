"""Tiny peft models, built from a config."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

VOCABULARY = 40


def adapted(base, task, targets, trained=True):
    options = {"r": 2, "target_modules": targets, "fan_in_fan_out": task == "CAUSAL_LM"}
    net = peft.get_peft_model(base, peft.LoraConfig(task_type=task, **options))
    for name, weight in net.named_parameters():
        if "lora_B" in name and trained:
            weight.data.normal_(0, 0.1)
    return net


def classifier(dtype=torch.float32, seed=0, kind="SequenceClassification", **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    base = getattr(transformers, f"BertFor{kind}")(config).to(dtype)
    return adapted(base, "SEQ_CLS" if kind[0] == "S" else None, ["query", "value"], **options)


def language_model(dtype=torch.float32, **options):
    torch.manual_seed(0)
    sizes = {"n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.1}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    base = transformers.GPT2LMHeadModel(config).to(dtype)
    return adapted(base, "CAUSAL_LM", ["c_attn", "c_fc"], **options)


def sentences(rows=64):
    """The label is whether most tokens are from the vocabulary's upper half."""
    ids = torch.randint(1, VOCABULARY, (rows, 7))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, (ids > 20).sum(1).gt(
        3
    ).long()


def counting(rows=64):
    """Each token is one more than the last, within 1 to 6."""
    return (torch.randint(6, (rows, 1)) + torch.arange(8)) % 6 + 1
