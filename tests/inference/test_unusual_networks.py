"""Networks as people really write them get the right numbers, or a refusal that names the cause."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyrobnn as pb
from pyrobnn.network.switches import full_precision
from tests import zoo
from tests.zoo import Wired

QUICK = pb.MAP(epochs=150)
SAMPLER = pb.SGHMC(num_samples=5, num_chains=2, warmup_steps=5, steps_per_sample=10)


def body(inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def regression(rows=60):
    x = torch.randn(rows, 2)
    return x, x[:, 0].sin() + 0.1 * torch.randn(rows)


def fitted(net, data, method, prior=None, likelihood=None, **options):
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood or pb.Gaussian())
    return pb.fit(model, data, method, progress=False, **options)


def slope(m, x, create_graph=True):
    u = m.body(x)
    return torch.cat([u, torch.autograd.grad(u.sum(), x, create_graph=create_graph)[0][:, :1]], 1)


def under_enable_grad(m, x):
    with torch.enable_grad():
        return slope(m, x.requires_grad_())


def setting_the_flag(m, x):
    x.requires_grad = True
    return slope(m, x)


def functional_slope(m, x):
    return torch.cat([m.body(x), torch.func.grad(lambda z: m.body(z).sum())(x)[:, :1]], 1)


class Adjoint(torch.autograd.Function):
    """Keeps no graph, and calls the module again in the backward pass."""

    @staticmethod
    def forward(context, module, x, *weights):
        context.module, context.x = module, x
        return module(x)

    @staticmethod
    def backward(context, cotangent):
        with torch.enable_grad():
            weights = [weight.requires_grad_() for weight in context.module.parameters()]
            output = context.module(context.x.detach())
        return None, None, *torch.autograd.grad(output, weights, cotangent)


class Graphless(torch.autograd.Function):
    """A right first derivative that autograd cannot differentiate again."""

    @staticmethod
    def forward(context, z):
        context.z = z.detach()
        return z.sin()

    @staticmethod
    def backward(context, cotangent):
        return cotangent.detach() * context.z.cos()


def plain(m, x):
    return m.body(x)


def with_slope(m, x):
    return slope(m, x.clone().requires_grad_())


# Each with a plainly written twin.
HARD = {
    "enable_grad": (under_enable_grad, with_slope),
    "force field": (lambda m, x: slope(m, x.requires_grad_()), with_slope),
    "graph in training only": (lambda m, x: slope(m, x.requires_grad_(), m.training), with_slope),
    "caller tracks x": (slope, with_slope),
    "flag set": (setting_the_flag, with_slope),
    "torch.func": (functional_slope, with_slope),
    "adjoint": (lambda m, x: Adjoint.apply(m.body, x, *m.body.parameters()), plain),
    "checkpoint": (lambda m, x: checkpoint(m.body, x, use_reentrant=False), plain),
    "reentrant": (lambda m, x: checkpoint(m.body, x, use_reentrant=True), plain),
    "no second derivative": (lambda m, x: Graphless.apply(m.body(x)), lambda m, x: m.body(x).sin()),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", HARD)
def test_laplace_is_dense_algebra_however_the_network_differentiates(name):
    layers = body().double()
    net, twin = (Wired(wiring, body=layers) for wiring in HARD[name])
    x, new = torch.randn(12, 2).double(), torch.randn(5, 2).double()
    names = [name for name, _ in twin.named_parameters()]
    seen, unseen = (zoo.dense_jacobian(twin, rows, names).flatten(0, 1) for rows in (x, new))
    covariance = (seen.T @ seen / 0.3**2 + torch.eye(seen.shape[1]) / 0.7**2).inverse()
    expected = (unseen @ covariance * unseen).sum(1)

    data, method = (x, twin(x).detach()), pb.Laplace(structure="full")
    post = fitted(net, data, method, pb.Isotropic(0.7), pb.Gaussian(0.3), pretrained=True)
    with torch.inference_mode():
        prediction = post.predict(new)
    torch.testing.assert_close(prediction.mean, twin(new).detach())
    torch.testing.assert_close(prediction.epistemic_std.flatten().square(), expected)
    direction = torch.randn(1, seen.shape[1]).double()
    change = post.linearization.jvp(new, direction).flatten()
    torch.testing.assert_close(change, unseen @ direction[0])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", ["force field", "adjoint", "checkpoint", "reentrant"])
@pytest.mark.filterwarnings("ignore:A chain hardly moved")
def test_training_and_sampling_follow_the_plain_twin(name):
    layers, x = body().double(), torch.randn(30, 2).double()
    net, twin = (Wired(wiring, body=layers) for wiring in HARD[name])
    data = x, twin(x).detach() + torch.randn(30, 1).double()
    chains = pb.SGHMC(num_samples=2, warmup_steps=0, steps_per_sample=3, step_size=0.01, friction=1)
    for method in (pb.MAP(epochs=10), chains):
        found, expected = (
            fitted(one, data, method, likelihood=pb.Gaussian(1)) for one in (net, twin)
        )
        torch.testing.assert_close(found.predict(x).mean, expected.predict(x).mean)


def test_a_network_that_recomputes_in_training_mode_alone_trains_alike():
    def wiring(m, x):
        return checkpoint(m.body, x, use_reentrant=False) if m.training else m.body(x)

    layers, data = body(), regression()
    found, expected = (
        fitted(Wired(w, body=layers), data, pb.MAP(epochs=20)) for w in (wiring, plain)
    )
    torch.testing.assert_close(found.predict(data[0]).mean, expected.predict(data[0]).mean)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.head(m.body(x).detach()),
        lambda m, x: m.head((h := m.body(x)) + h.detach().square()),
        lambda m, x: m.head(3 * (h := m.body(x)) - 2 * h.detach()),
    ],
)
def test_a_gradient_that_is_not_the_derivative_is_refused_by_name(wiring):
    net, data = Wired(wiring, body=body(2, 3), head=nn.Linear(3, 1)), regression()
    with pytest.raises(pb.IncompatibleError, match=r"gradient of 'body\..*Point\(\) or Frozen"):
        fitted(net, data, pb.Laplace(), pretrained=True)
    post = fitted(
        net, data, pb.Laplace(), {"body": pb.Frozen(), "*": pb.Isotropic()}, pretrained=True
    )
    assert (post.predict(data[0]).epistemic_std > 0).all()


def test_unused_weights_are_named_and_refused_if_nothing_else_is_random():
    net, data = Wired(plain, body=body(), spare=nn.Linear(2, 2)), regression()
    post = fitted(net, data, pb.Laplace(), pretrained=True)
    assert any("'spare.weight'" in note for note in post.record.notes)
    with pytest.raises(pb.IncompatibleError, match=r"does not depend on 'spare\.weight'"):
        fitted(
            net, data, pb.Laplace(), {"spare": pb.Isotropic(), "*": pb.Frozen()}, pretrained=True
        )


def test_every_head_is_a_last_layer():
    def wiring(m, x):
        h = m.body(x).relu_()
        m.aside(h)
        return torch.cat([m.first(h), m.second(h)], 1)

    heads = {"first": nn.Linear(4, 1), "second": body(4), "aside": nn.Linear(4, 1)}
    net, x = Wired(wiring, body=body(2, 4), **heads), torch.randn(30, 2)
    post = fitted(net, (x, x.sin()), pb.Laplace(), pb.LastLayer(), pretrained=True)
    assert [block.name for block in post.model.random_blocks()] == ["first", "second.2"]
    assert (post.predict(x).epistemic_std > 0).all()


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = body(2, 3), nn.Linear(3, 1)
        self.steps = [lambda x: self.body(x), lambda h, head=self.head: head(h)]

    def forward(self, x):
        return self.steps[1](self.steps[0](x))


def test_closures_over_the_network_are_fitted_and_reloaded(tmp_path):
    net, (x, y) = Closing(), regression()
    before = copy.deepcopy(net.state_dict())
    post = fitted(net, (x, y), QUICK)
    assert (post.predict(x).mean - y).std() < 0.2
    torch.testing.assert_close(net.state_dict(), before)
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", Closing())
    torch.testing.assert_close(loaded.predict(x).mean, post.predict(x).mean)


def test_layers_that_are_not_registered_are_refused_by_name():
    listed = Wired(lambda m, x: m.head(m.layers[0](x)), layers=[body(2, 3)], head=nn.Linear(3, 1))
    with pytest.raises(pb.IncompatibleError, match=r"in 'layers'.*nn\.ModuleList"):
        fitted(listed, regression(), QUICK)
    outside = body(2, 3)
    with pytest.raises(pb.IncompatibleError, match="has not registered"):
        fitted(Wired(lambda m, x: m.head(outside(x)), head=nn.Linear(3, 1)), regression(), QUICK)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_drawn_weights_have_spectral_norm_one(norm, tmp_path):
    def build():
        return nn.Sequential(norm(nn.Linear(2, 6)), nn.Tanh(), nn.Linear(6, 1)).eval()

    net, (x, y) = build(), regression()
    post = fitted(net, (x, y), pb.VI(epochs=100, init_scale=0.5))
    functions = post.predictive_draws(x, num_samples=3).outputs[0]
    for state, function in zip(post.weights(3), functions, strict=True):
        net.load_state_dict(state)
        torch.testing.assert_close(net(x)[:, 0], function, atol=1e-4, rtol=1e-4)
        assert torch.linalg.matrix_norm(net[0].weight, 2).item() == pytest.approx(1, abs=1e-4)
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", build())
    torch.testing.assert_close(loaded.predict(x).mean, post.predict(x).mean)


@pytest.mark.parametrize(
    ("wiring", "outputs", "likelihood"),
    [
        (lambda m, x: m.body(x).sigmoid(), 1, pb.Bernoulli()),
        (lambda m, x: (m.body(x).tanh() + 1) / 2, 1, pb.Bernoulli()),
        (lambda m, x: m.body(x).softmax(1), 2, pb.Categorical()),
        (lambda m, x: m.body(x).log_softmax(1).exp(), 2, pb.Categorical()),
    ],
)
def test_probabilities_are_refused_however_they_are_made(wiring, outputs, likelihood):
    x = torch.randn(30, 2)
    with pytest.raises(pb.IncompatibleError, match="returns probabilities"):
        fitted(Wired(wiring, body=body(2, outputs)), (x, x[:, 0] > 0), QUICK, None, likelihood)


def test_logits_that_happen_to_lie_between_zero_and_one_are_not():
    net, x = Wired(lambda m, x: m.body(x).squeeze(-1), body=body()), torch.randn(30, 2)
    nn.init.zeros_(net.body[2].weight)
    nn.init.constant_(net.body[2].bias, 0.5)
    post = fitted(net, (x, x[:, 0] > 0), QUICK, likelihood=pb.Bernoulli())
    assert (post.predict(x).probs.argmax(1) == (x[:, 0] > 0)).float().mean() > 0.9


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_acts_as_the_dense_one_and_is_saved(layout, tmp_path):
    def build(matrix):
        net = Wired(
            lambda m, x: m.head((m.adjacency @ m.inner(x).T).T.tanh()), **copy.deepcopy(layers)
        )
        net.register_buffer("adjacency", matrix)
        return net

    layers, (x, y) = {"inner": nn.Linear(2, 4), "head": nn.Linear(4, 1)}, regression()
    dense = torch.eye(4) + torch.eye(4).roll(1, 0)
    sparse = dense.to_sparse(layout=layout)
    for method in (pb.Laplace(training=pb.MAP(epochs=20)), pb.VI(epochs=20)):
        post, expected = (fitted(build(matrix), (x, y), method) for matrix in (sparse, dense))
        post.save(tmp_path / "post.safetensors")
        loaded = pb.load(tmp_path / "post.safetensors", build(2 * sparse))
        torch.testing.assert_close(
            loaded.predict(x).std, expected.predict(x).std, rtol=1e-2, atol=0
        )


def test_a_compiled_network_is_the_plain_one():
    net, (x, y) = body(), regression()
    compiled = torch.compile(net)
    post, expected = (fitted(one, (x, y), SAMPLER) for one in (compiled, net))
    assert post.predict(x).mean.equal(expected.predict(x).mean)
    compiled.load_state_dict(post.weights(1)[0])
    torch.testing.assert_close(net.state_dict(), expected.weights(1)[0])


def test_complex_weights_are_refused():
    with pytest.raises(pb.IncompatibleError, match="'weight' is complex"):
        pb.BNN(nn.Linear(2, 1, dtype=torch.complex64), likelihood=pb.Gaussian())


def normed():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def off_centre_classes():
    x = torch.randn(120, 2) + 2
    return x, (x[:, 0] > x[:, 1]).long()


@pytest.mark.parametrize("method", [SAMPLER, pb.VI(epochs=50)])
def test_untrained_batch_statistics_are_trained_to_match_the_weights(method):
    net, (x, y) = normed().eval(), off_centre_classes()
    post = fitted(net, (x, y), method, likelihood=pb.Categorical())
    assert (post.predict(x).probs.argmax(1) == y).float().mean() > 0.9
    net.load_state_dict(post.weights(1)[0])
    assert net[1].running_mean.any() and (net(x).argmax(1) == y).float().mean() > 0.85


def test_draws_from_a_training_loop_get_statistics_of_their_own(tmp_path):
    (x, y), nets = off_centre_classes(), [normed() for _ in range(3)]
    for net in nets:
        optimizer = torch.optim.Adam(net.parameters(), 0.05)
        for _ in range(60):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
    draws = {n: w.detach()[None] for n, w in torch.func.stack_module_state(nets)[0].items()}
    post = pb.inference.from_draws(pb.BNN(normed(), likelihood=pb.Categorical()), (x, y), draws)
    expected = torch.stack([net(x).softmax(1) for net in nets]).mean(0).detach()
    post.save(tmp_path / "post.safetensors")
    for one in (post, pb.load(tmp_path / "post.safetensors", normed())):
        torch.testing.assert_close(one.predict(x).probs, expected, atol=0.02, rtol=0)
    own = normed().eval()
    own.load_state_dict(post.weights(1)[0])
    assert (own(x).argmax(1) == y).float().mean() > 0.95


def test_draws_outside_a_sites_support_are_refused():
    model = pb.BNN(nn.Linear(2, 1), likelihood=pb.Gaussian())
    draws = {"weight": torch.ones(1, 3, 1, 2), "bias": torch.ones(1, 3, 1)}
    with pytest.raises(pb.DataError, match=r"'noise_scale' hold -2\.25, outside"):
        pb.inference.from_draws(model, regression(), draws | {"noise_scale": -2.25 * draws["bias"]})


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.LastLayer()])
@pytest.mark.parametrize("method", [pb.Laplace(), pb.VI(epochs=5)])
def test_threads_predict_as_one_does(method, prior):
    net = Wired(lambda m, x: m.head(m.lstm(x[..., None])[0][:, -1]), head=nn.Linear(4, 1))
    net.lstm = nn.LSTM(1, 4, batch_first=True)
    post = fitted(net, regression(), method, prior, pretrained=True)
    batches = list(torch.randn(16, 20, 2))

    def spread(x):
        return post.predict(x, num_samples=20).epistemic_std

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(spread, batches))
    torch.testing.assert_close(together, [spread(x) for x in batches])


def test_frozen_weights_are_held_once():
    prior = {"0": pb.Frozen(), "*": pb.Isotropic()}
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), *body(4))
    model = pb.BNN(net, prior, likelihood=pb.Gaussian())
    method = pb.Ensemble(method=pb.Laplace(training=pb.MAP(epochs=5)), size=2)
    members = pb.fit(model, regression(), method, progress=False).members
    places = {
        one.network.weights["0.weight"].data_ptr() for one in (model, *(m.model for m in members))
    }
    assert len(places) == 1


def test_what_a_network_caches_is_neither_copied_nor_saved(tmp_path):
    def wiring(m, x):
        m.hidden = m.inner(x).tanh()
        return m.head(m.hidden)

    net, (x, y) = Wired(wiring, inner=nn.Linear(2, 4), head=nn.Linear(4, 1)), regression()
    post = fitted(net, (x, y), SAMPLER)
    post.predict(x)
    post.save(tmp_path / "post.safetensors")
    assert b"hidden" not in (tmp_path / "post.safetensors").read_bytes()
    assert fitted(net, (x, y), pb.MAP(epochs=2), init=post).predict(x).mean.isfinite().all()


def test_devices_that_cannot_serve_are_refused_at_once():
    net, data = body(), regression()
    with pytest.raises(pb.SettingError, match="'mps' cannot be used here: it has no float64"):
        fitted(net, data, QUICK, device="mps")
    model = pb.BNN(net, likelihood=pb.Gaussian())
    with torch.device("meta"), pytest.raises(pb.SettingError, match="default device is 'meta'"):
        pb.fit(model, data, QUICK)


def test_reduced_precision_around_a_fit_changes_nothing():
    net, (x, y) = body(), regression()
    expected = fitted(net, (x, y), pb.Laplace(), pretrained=True).predict(x).std
    with torch.autocast("cpu", torch.bfloat16):
        prediction = fitted(net, (x, y), pb.Laplace(), pretrained=True).predict(x)
    assert prediction.std.equal(expected)
    torch.set_float32_matmul_precision("medium")
    try:
        with full_precision(torch.device("cpu")):
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
