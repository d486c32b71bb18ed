"""Frozen bases, Laplace over LoRA and language models, on tiny peft models."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import pyrobnn as pb
from pyrobnn.network.initialization import fresh_weights
from tests.adapters import VOCABULARY, classifier, counting, language_model, sentences
from tests.problems import classification, small_net


def after_the_fact(net, data, likelihood=pb.Categorical(), prior=pb.Isotropic(), **options):  # noqa: B008
    model = pb.BNN(net, prior, likelihood=likelihood)
    return pb.fit(model, data, pretrained=True, progress=False, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_base_is_shared_and_left_out_of_the_file(dtype, tmp_path):
    net, (x, y) = classifier(dtype), sentences()
    trained = {name for name, weight in net.named_parameters() if weight.requires_grad}
    post = after_the_fact(net.requires_grad_(False), (x, y))  # as from_pretrained leaves it
    for name, weight in post.model.network.weights.items():
        is_shared = weight.data_ptr() == net.get_parameter(name).data_ptr()
        expected = (torch.float32, False) if name in trained else (dtype, True)
        assert (weight.dtype, is_shared) == expected
    probs, plain = post.predict(x).probs, net.eval()(**x).logits
    clear = (plain[:, 0] - plain[:, 1]).abs() > 0.05
    assert probs.dtype == torch.float32 and probs.argmax(1)[clear].equal(plain.argmax(1)[clear])
    post.save(small := tmp_path / "small")
    post.save(whole := tmp_path / "whole", frozen=True)
    assert small.stat().st_size < 0.4 * whole.stat().st_size
    (rebuilt := classifier(dtype)).classifier.original_module.weight.data.normal_()
    assert pb.load(small, rebuilt).predict(x).probs.equal(probs)
    other = classifier(dtype, seed=1)
    assert pb.load(whole, other).predict(x).probs.equal(probs)
    with pytest.raises(pb.FormatError, match="same base"):
        pb.load(small, other)
    net.merge_and_unload()
    with pytest.raises(pb.IncompatibleError, match="merge_and_unload"):
        post.predict(x)


@pytest.mark.parametrize("prior", [pb.LastLayer(), {"0": pb.Isotropic(), "*": pb.Frozen()}])
def test_any_half_precision_network_predicts_as_its_float_copy_does(prior):
    (x, y), net = classification(200), small_net(3).bfloat16()
    half, full = (after_the_fact(n, (x, y), prior=prior) for n in (net, copy.deepcopy(net).float()))
    torch.testing.assert_close(half.predict(x).probs, full.predict(x).probs, rtol=0, atol=0.03)
    with pytest.raises(pb.IncompatibleError, match="too coarse to train"):
        pb.fit(pb.BNN(net, pb.LastLayer(), likelihood=pb.Categorical()), (x, y))


def test_fresh_adapters_change_nothing_at_first():
    net = classifier()
    network = pb.BNN(net, likelihood=pb.Categorical()).network
    for name, weight in fresh_weights(network).items():
        assert weight.equal(net.get_parameter(name)) == (name in network.base.names)
        assert "lora_B" not in name or not weight.any()


def test_multiple_choice_and_updates_keep_wide_factors_at_low_rank():
    ids, y = torch.randint(1, VOCABULARY, (30, 3, 5)), torch.arange(30) % 3
    post = after_the_fact(classifier(kind="MultipleChoice"), ({"input_ids": ids}, y))
    newer = post.update(({"input_ids": ids[:5].flip(2)}, y[:5]))
    for one in (post, newer):
        shapes = {tuple(t.shape) for key, t in one.curvature.tensors().items() if "lora" in key}
        assert shapes == {(2, 2), (11, 48)}
    assert newer.covariance.logdet_precision > post.covariance.logdet_precision
    assert post.to_module().passes == 4


@pytest.fixture(scope="module")
def counter():
    ids = counting()
    model = pb.BNN(language_model(trained=False), likelihood=pb.NextToken())
    return pb.fit(model, (ids, ids), pb.IVON(epochs=150), progress=False), ids


def test_next_token_scores_what_transformers_own_loss_does():
    net, ids = language_model().eval(), torch.randint(VOCABULARY, (9, 8))
    labels = ids.masked_fill(torch.rand(9, 8) < 0.3, -100)
    post = after_the_fact(net, (ids, labels), pb.NextToken(), method=pb.MAP())
    loss, counted = net(input_ids=ids, labels=labels).loss.item(), (labels[:, 1:] >= 0).sum()
    assert pb.diagnostics.evaluate(post, (ids, labels))["token_nll"] == pytest.approx(loss, 1e-5)
    assert -post.predict(ids).log_prob(labels).sum() / counted == pytest.approx(loss, 1e-5)
    drawn = post.predictive_draws(ids).log_prob(labels)[0, 0]
    torch.testing.assert_close(drawn, post.predict(ids).log_prob(labels))
    rows = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    torch.testing.assert_close(post.predict(rows).log_prob(labels), drawn)
    expected = net.generate(
        input_ids=ids,
        max_new_tokens=5,
        do_sample=False,
        pad_token_id=0,
        attention_mask=torch.ones_like(ids),
    )[:, 8:]
    assert post.generate(ids, max_new_tokens=5, temperature=0).tokens.equal(expected)


def test_labels_at_the_wrong_positions_are_refused():
    ids = counting()
    with pytest.raises(pb.DataError, match=r"Use NextToken\(\)"):
        after_the_fact(language_model(), (ids, ids))
    with pytest.raises(pb.DataError, match="shifted=True"):
        after_the_fact(language_model(), (ids[:, :-1], ids[:, 1:]), pb.NextToken())
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    with pytest.raises(pb.IncompatibleError, match="causal"):
        after_the_fact(nn.Sequential(nn.Embedding(8, 8), layer), (ids, ids), pb.NextToken())


def test_a_language_model_learns_and_writes(counter, tmp_path):
    post, ids = counter
    post.save(tmp_path / "post")
    post = pb.load(tmp_path / "post", language_model())
    assert pb.diagnostics.evaluate(post, (ids, ids))["accuracy"] > 0.95
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 1]])
    prompt = {"input_ids": torch.tensor([[1, 2, 3], [4, 5, 0], [0, 1, 2]]), "attention_mask": mask}
    text = post.generate(prompt, max_new_tokens=4, temperature=0, eos_token_id=6)
    assert text.tokens.tolist() == [[4, 5, 6, 6], [6, 6, 6, 6], [3, 4, 5, 6]]
    assert not text.entropy[1, 1:].any()
    whole = post.predict(torch.tensor([[1, 2, 3, 4, 5]]))
    for name in ("entropy", "mutual_information"):
        expected = getattr(whole, name)[0, 2:]
        torch.testing.assert_close(getattr(text, name)[0, :3], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_laplace_keeps_a_language_models_networks_fluent(counter, dtype):
    net, ids = language_model(dtype), counter[1]
    net.load_state_dict(counter[0].start(0))
    post = after_the_fact(net, (ids, ids), pb.NextToken(), valid=(ids[:9].flip(0),) * 2)
    prediction, logits = post.predict(ids, num_samples=6), []
    assert prediction.mutual_information.mean() > 0.003
    for weights in post.weights(6):
        net.load_state_dict(weights)
        logits.append(net.eval()(ids).logits.float() * post.predictive.link_mean)
        assert (logits[-1][:, :-1].argmax(-1) == ids[:, 1:]).float().mean() > 0.9
    if dtype == torch.float32:
        assert max(post.to_module(ids).gaps.values()) < 1e-5
        dense = type(prediction).from_logits(torch.stack(logits))
        for name in ("probs", "mutual_information"):
            torch.testing.assert_close(getattr(prediction, name), getattr(dense, name))


def test_ragged_dict_rows_are_predicted_and_scored_as_they_are_fitted(counter):
    def collate(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}

    post, ids = counter
    rows = [{"input_ids": row[: 3 + at // 2]} for at, row in enumerate(ids[:10])]
    loader, whole = DataLoader(rows, 3, collate_fn=collate), collate(rows)
    labels = whole.pop("labels")
    expected = post.predict(whole).log_prob(labels)
    torch.testing.assert_close(post.predict(loader).log_prob(labels), expected)
    assert pb.diagnostics.evaluate(post, loader)["nll"] == pytest.approx(
        -expected.mean().item(), 1e-4
    )
    again = pb.fit(post.model, loader, pb.Laplace(training=pb.MAP(epochs=2)), progress=False)
    assert again.predict(loader).entropy.shape == (10, 7)
