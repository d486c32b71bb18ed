"""Certify LeNet on MNIST: learn the prior on one half of the training set, and fit on the other.

PYROBNN_DATA=DIR python examples/certify_mnist.py
"""

import torch

import pyrobnn as pb
from pyrobnn.study.datasets.named import data_folder, named_images

mnist = named_images("mnist", data_folder(None))
x, y = mnist.x / 255, mnist.y
torch.manual_seed(0)
halves = torch.randperm(mnist.num_train).chunk(2)
first, second = ((x[rows], y[rows]) for rows in halves)
test = x[mnist.num_train :], y[mnist.num_train :]

net = pb.LeNet()
model = pb.BNN(net, likelihood=pb.Categorical())
source = pb.fit(model, first, pb.Laplace(training=pb.MAP(epochs=4, lr=0.003), mc_samples=1))
prior = source.as_prior(source.record.fitting_temperature)
print(prior)

model = pb.BNN(net, prior, likelihood=pb.Categorical())
post = pb.fit(model, second, pb.Laplace(training=pb.MAP(epochs=2), mc_samples=1, bound="catoni"))
print(pb.diagnostics.certify(post, second))
# Test rows are unseen too, so their certificate holds an estimate of the error that was bounded.
print(f"Gibbs error on the test set: {pb.diagnostics.certify(post, test).sampled_error:.4f}")
