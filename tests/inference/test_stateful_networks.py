"""Networks that cache, mutate or transform inside `forward`, and data that hide their order."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import pyrobnn as pb
from pyrobnn.network import Layout
from tests.problems import regression, small_net

pytestmark = pytest.mark.filterwarnings("ignore:A chain hardly moved")

QUICK = pb.MAP(epochs=30)
METHODS = {
    "sghmc": pb.SGHMC(num_samples=3, num_chains=2, warmup_steps=3, steps_per_sample=10),
    "vi": pb.VI(epochs=30),
    "map": QUICK,
}


class Cached(nn.Module):
    """Keeps a table that it derives from a weight, as LeViT's attention does."""

    def __init__(self):
        super().__init__()
        self.body, self.bias, self.cache = small_net(), nn.Parameter(torch.randn(3)), {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.training or "bias" not in self.cache:
            self.cache["bias"] = self.bias.flip(0)
        return self.body(x + self.cache["bias"])


class LazyBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_net()
        self.register_buffer("phases", None, persistent=False)

    def forward(self, x):
        if self.phases is None:
            self.phases = torch.arange(x.shape[1]).cos()
        return self.body(x + self.phases)


class NewBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_net()

    def forward(self, x):
        if not hasattr(self, "mask"):
            self.register_buffer("mask", torch.tensor([1.0, 0.0, 1.0]), persistent=False)
        return self.body(x * self.mask)


class Centering(nn.Module):
    def __init__(self, registered):
        super().__init__()
        self.body, self.last_input = small_net(), torch.zeros(2, 3)
        (self.register_buffer if registered else self.__setattr__)("center", torch.zeros(3))

    def forward(self, x):
        self.last_input = x
        if self.training:
            self.center = (self.center + x.mean(0)) / 2
        return self.body(x - self.center)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.pairs = nn.Parameter(torch.ones(1)), nn.Parameter(torch.randn(3, 2))

    def forward(self, x):
        return self.gain * (x * torch.view_as_complex(self.pairs)).sum(1, keepdim=True).abs()


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 4, max_norm=0.5), nn.Linear(12, 1)

    def forward(self, x):
        return self.head(self.table((x > 0).long()).flatten(1))


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_net()

    def forward(self, x):
        return torch.vmap(self.body)(x)


def spectral():
    return nn.Sequential(spectral_norm(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 1))


def fitted(net, data, method=QUICK):
    return pb.fit(pb.BNN(net, likelihood=pb.Gaussian()), data, method)


@torch.no_grad()
def by_plain_copy(net, state, x):
    (twin := copy.deepcopy(net).train()).load_state_dict(state)
    return twin.eval()(x)[:, 0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("make", [Cached, LazyBuffer, NewBuffer, Complex, Bounded, spectral])
def test_each_draw_is_the_users_own_network_at_its_weights(make, method):
    net, (x, y) = make().eval(), regression()
    if make is Cached:
        with torch.no_grad():
            net(x)  # so that its cache comes filled
    post = fitted(net, (x, y), METHODS[method])
    assert not any("do not use" in note for note in post.record.notes)
    count = {"sghmc": 6, "vi": 4, "map": 1}[method]
    wanted = torch.stack([by_plain_copy(net, state, x) for state in post.weights(count)])
    drawn = post.predictive_draws(x, num_samples=count).outputs.flatten(0, 1)
    torch.testing.assert_close(drawn.sort(0).values, wanted.sort(0).values, atol=1e-4, rtol=1e-4)


def test_laplace_differentiates_through_a_bound_on_embeddings():
    net, (x, y) = Bounded().double(), regression()
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))
    post = pb.fit(model, (x, y), pb.Laplace(structure="full"), pretrained=True)
    mode = Layout({name: value.shape for name, value in net.state_dict().items()})
    flat, steps = mode.flatten(net.state_dict()), 1e-6 * torch.eye(mode.size).double()
    ahead, behind = (
        torch.stack([by_plain_copy(net, mode.unflatten(one), x) for one in flat + sign * steps])
        for sign in (1, -1)
    )
    jacobian = (ahead - behind).T / 2e-6
    covariance = (jacobian.T @ jacobian / 0.25 + torch.eye(mode.size)).inverse()
    torch.testing.assert_close(post.joint(x)[1], jacobian @ covariance @ jacobian.T)


def test_running_state_is_kept_as_a_buffer_and_refused_as_an_attribute():
    x, y = regression()
    post = fitted(Centering(registered=True), (x + 2, y))
    torch.testing.assert_close(post.weights(1)[0]["center"], x.mean(0) + 2)
    with pytest.raises(pb.IncompatibleError, match=r"'center'.*register_buffer"):
        fitted(Centering(registered=False), (x + 2, y))


def test_a_mapped_network_is_standardised_like_the_plain_one():
    net, (x, y) = Mapped(), regression()
    raw = 40 * x + 300, 1000 * y + 5000
    mapped, plain = (fitted(one, raw).predict(raw[0]).mean for one in (net, net.body))
    torch.testing.assert_close(mapped, plain, atol=5, rtol=0)


def test_weights_of_a_layer_that_is_both_first_and_last_are_refused_in_raw_units():
    layer, x = nn.Linear(3, 3), regression()[0]
    post = fitted(nn.Sequential(layer, nn.Tanh(), layer), (50 * x + 300, 1000 * x + 5000))
    with pytest.raises(pb.IncompatibleError, match="cannot be folded"):
        post.weights(1)


def test_a_loader_with_its_own_iteration_is_refused():
    class Scaled(DataLoader):
        def __iter__(self):
            return ((x / 255, y) for x, y in super().__iter__())

    with pytest.raises(pb.DataError, match="Scaled has an __iter__ of its own"):
        fitted(small_net(), Scaled(list(zip(*regression(), strict=True)), 8))


def test_a_collate_that_sorts_can_fit_but_not_predict():
    def collate(items):
        items = sorted(items, key=lambda item: -len(item[0]))
        return pad_sequence([x for x, _ in items], True)[:, :3], torch.stack([y for _, y in items])

    rows = [(torch.randn(3 + at % 4), torch.randn(())) for at in range(24)]
    post = fitted(small_net(), loader := DataLoader(rows, 8, collate_fn=collate))
    with pytest.raises(pb.DataError, match="changes the order"):
        post.predict(loader)


def test_a_list_of_a_tables_rows_is_matched_by_name():
    x, y = regression()
    frame = pd.DataFrame(x.numpy(), columns=["a", "b", "c"])
    post, moved = fitted(small_net(), (frame, y)), frame[["c", "a", "b"]]
    torch.testing.assert_close(
        post.predict([moved.iloc[0], moved.iloc[1]]).mean, post.predict(frame[:2]).mean
    )
