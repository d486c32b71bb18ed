"""Batches whose tensors lack the rows first, against a network that is run row by row."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import pyrobnn as pb
from pyrobnn import diagnostics
from tests.problems import QUICK


def graphs(count, seed=0):
    generator, items = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        size = int(torch.randint(1, 5, (), generator=generator))
        nodes = torch.randn(size, 2, generator=generator, dtype=torch.float64)
        edges = torch.randint(size, (2, size), generator=generator)
        items.append((nodes, edges, nodes[:, 0].sum().tanh()))
    return items


def collate(items):
    nodes, edges, y = zip(*items, strict=True)
    sizes = torch.tensor([len(own) for own in nodes])
    shifted = [own + start for own, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
    return torch.cat(nodes), torch.cat(shifted, 1), torch.repeat_interleave(sizes), torch.stack(y)


@dataclass
class Batch:
    nodes: torch.Tensor
    edges: torch.Tensor
    graph: torch.Tensor
    y: torch.Tensor | None = None


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.out = nn.Linear(2, 3), nn.Linear(3, 1)

    def forward(self, nodes, edges=None, graph=None):
        if edges is None:
            nodes, edges, graph = nodes.nodes, nodes.edges, nodes.graph
        h = self.message(nodes.index_add(0, edges[1], nodes[edges[0]])).tanh()
        return self.out(h.new_zeros(int(graph.max()) + 1, 3).index_add(0, graph, h))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(2, 2), nn.Linear(2, 1)

    def forward(self, packed):
        return self.out(self.rnn(packed)[1][0])


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.out = nn.EmbeddingBag(4, 2), nn.Linear(2, 1)

    def forward(self, ids, offsets):
        return self.out(self.bag(ids, offsets).tanh())


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1)

    def forward(self, x, adjacency):
        return self.out(torch.sparse.mm(adjacency, x.T).T).tanh()


def targets(items):
    return torch.stack([item[-1] for item in items])


def bags(items):
    sizes = torch.tensor([item[1].shape[1] for item in items])
    return torch.cat([item[1][0] for item in items]), sizes.cumsum(0) - sizes, targets(items)


ADJACENCY = torch.tensor([[1.0, 0.5], [0.0, 1.0]], dtype=torch.float64).to_sparse()
# The network, the collate function, and the network's arguments in a batch.
KINDS = {
    "tuple": (GraphNet, collate, lambda batch: batch[:-1]),
    "dict": (
        GraphNet,
        lambda items: vars(Batch(*collate(items))),
        lambda batch: [Batch(**batch)],
    ),
    "object": (GraphNet, lambda items: Batch(*collate(items)), lambda batch: [batch]),
    "packed": (
        Packed,
        lambda items: (pack_sequence([item[0] for item in items], False), targets(items)),
        lambda batch: batch[:1],
    ),
    "bags": (Bags, bags, lambda batch: batch[:-1]),
    "shared matrix": (
        Shared,
        lambda items: (torch.stack([item[0][0] for item in items]), ADJACENCY, targets(items)),
        lambda batch: batch[:-1],
    ),
}
TRAIN, NEW = graphs(9), graphs(5, seed=1)


@pytest.mark.parametrize("kind", KINDS)
def test_laplace_on_ragged_batches_is_the_dense_one(kind):
    build, own, arguments = KINDS[kind]
    net = build().double()
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))
    loader = DataLoader(TRAIN, 2, collate_fn=own)  # 2 is also the length of an edge list
    post = pb.fit(model, loader, pb.Laplace(structure="full"), pretrained=True)

    def rows(items):
        outputs = [net(*arguments(own([item])))[0, 0] for item in items]
        grads = [torch.autograd.grad(output, list(net.parameters())) for output in outputs]
        flat = [torch.cat([part.flatten() for part in grad]) for grad in grads]
        return torch.stack(outputs).detach(), torch.stack(flat)

    (_, seen), (mean, new) = rows(TRAIN), rows(NEW)
    covariance = torch.linalg.inv(seen.T @ seen / 0.25 + torch.eye(seen.shape[1]))
    prediction = post.predict(DataLoader(NEW, 3, collate_fn=own))
    torch.testing.assert_close(prediction.mean, mean)
    torch.testing.assert_close(prediction.epistemic_std**2, (new @ covariance * new).sum(1))


def test_graphs_that_are_mostly_of_one_size_are_not_taken_for_a_regular_array():
    """Sizes 2 and 4 fill a batch as 3 and 3 do."""
    by_size = {len(item[0]): item for item in graphs(20)}
    even = [(torch.randn(3, 2).double(), *by_size[3][1:]) for _ in range(6)]
    model = pb.BNN(GraphNet().double(), pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))
    method = pb.Laplace(structure="full")
    post = pb.fit(model, DataLoader(even, 6, collate_fn=collate), method, pretrained=True)
    items = [*even, *[by_size[2], by_size[4]] * 3]
    together, apart = (post.predict(DataLoader(items, n, collate_fn=collate)) for n in (6, 1))
    torch.testing.assert_close(together.epistemic_std, apart.epistemic_std)
    first, second = (
        pb.fit(model, DataLoader(items, n, collate_fn=collate), method, pretrained=True)
        for n in (6, 1)
    )
    assert first.log_evidence == pytest.approx(second.log_evidence)


@pytest.mark.parametrize("method", ["map", "vi", "sghmc", "nuts", "swag", "diffusion"])
def test_graphs_fit_as_their_pooled_features_do(method):
    """A linear layer on each graph's summed nodes is the same model in both forms."""

    class Pooled(nn.Linear):
        def forward(self, nodes, edges=None, graph=None):
            if graph is not None:
                nodes = nodes.new_zeros(int(graph.max()) + 1, 2).index_add(0, graph, nodes)
            return super().forward(nodes)

    model = pb.BNN(Pooled(2, 1).double(), pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))
    found = []
    for own in (collate, lambda items: (torch.stack([i[0].sum(0) for i in items]), targets(items))):
        post = pb.fit(model, DataLoader(TRAIN, 4, collate_fn=own), QUICK[method])
        found.append(diagnostics.evaluate(post, DataLoader(NEW, 3, collate_fn=own)))
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_graphs_are_recognised_and_need_no_targets_to_be_predicted(tmp_path):
    model = pb.BNN(Bags().double(), likelihood=pb.Gaussian())
    post = pb.fit(model, DataLoader(TRAIN, 4, collate_fn=bags), pb.MAP(epochs=1))
    assert post.was_fitted_on(DataLoader(TRAIN[::-1], 2, collate_fn=bags))
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", Bags())
    bare = loaded.predict(DataLoader(NEW, 2, collate_fn=lambda items: bags(items)[:-1]))
    assert bare.mean.equal(post.predict(DataLoader(NEW, 2, collate_fn=bags)).mean)


def by_length(items):
    items.sort(key=lambda item: -len(item[0]))
    return pack_sequence([item[0] for item in items]), targets(items)


@pytest.mark.parametrize(
    ("net", "data", "message"),
    [
        (Packed, DataLoader(TRAIN, 3, collate_fn=by_length), "enforce_sorted=False"),
        (
            GraphNet,
            DataLoader(TRAIN, 3, collate_fn=lambda items: (*collate(items)[:3], collate(items)[2])),
            "items has .* targets",
        ),
        (GraphNet, DataLoader(TRAIN, 3), "collate_fn"),
        (GraphNet, (collate(TRAIN)[:3], targets(TRAIN)), "DataLoader with a collate_fn"),
    ],
)
def test_batches_whose_rows_cannot_be_found_are_refused(net, data, message):
    with pytest.raises(pb.DataError, match=message):
        pb.fit(pb.BNN(net().double(), likelihood=pb.Gaussian()), data, pb.MAP(epochs=1))


def test_graphs_come_through_workers():
    model = pb.BNN(GraphNet().double(), likelihood=pb.Gaussian())
    loaders = [DataLoader(TRAIN, 4, collate_fn=collate, num_workers=n) for n in (0, 1)]
    means = [pb.fit(model, own, pb.MAP(epochs=2)).predict(own).mean for own in loaders]
    assert means[0].equal(means[1])
