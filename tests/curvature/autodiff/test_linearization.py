import pytest
import torch
from torch import nn

from pyrobnn.curvature import GGN, Linearization
from pyrobnn.curvature.autodiff import linearization
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.network import Network, find_blocks
from tests import zoo
from tests.curvature.dense import UNIT, Problem, batched, close, linearize, problem


def check_products(case, lin, x, dtype=torch.float64, tolerance=1e-9):
    close(lin.output(x).double(), case.output, tolerance)
    close(lin.jacobian(x).double(), case.jacobian, tolerance)
    for count in (1, 2, 12):  # alone, under vmap, and from the rows' Jacobians
        vectors = torch.randn(count, lin.layout.size, dtype=dtype)
        expected = (case.jacobian @ vectors.double().T).movedim(-1, 0)
        close(lin.jvp(x, vectors).double(), expected.reshape(count, *case.output.shape), tolerance)
        product = GGN(lin, batched(x, 6), case.hessian).multiply(vectors)
        close(product.double(), vectors.double() @ case.ggn, tolerance)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_products_match_dense_jacobians(name):
    case = problem(name)
    check_products(case, case.lin, case.x)


@pytest.mark.parametrize("name", ["conv", "lstm", "transformer", "embedding", "custom"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_float32_kernels_in_any_grad_mode(name, mode):
    case, (net, x) = problem(name), zoo.build(name, dtype=torch.float32)
    network = Network(net)
    with mode():
        lin = Linearization(network, network.weights, find_blocks(net))
        check_products(case, lin, x, torch.float32, 1e-4)


@pytest.mark.parametrize("name", ["conv", "rearranged", "embedding", "pixels", "squeezed"])
def test_a_tiny_memory_budget_changes_nothing(name, monkeypatch):
    case = problem(name)
    lin = linearize(case.net)
    monkeypatch.setattr(linearization, "_ONE_ROW", 1)
    monkeypatch.setattr(lin, "_budget", 1)
    monkeypatch.setattr("pyrobnn.curvature.autodiff.jacobians.budget", lambda device: 1)
    check_products(case, lin, case.x)


@pytest.mark.parametrize("name", ["mlp", "conv", "sequence", "reused"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda blocks: blocks[-1:],
        lambda blocks: blocks[:1],
        lambda blocks: [*blocks[-1].split(), blocks[0].split()[1]],
    ],
    ids=["last", "first", "split"],
)
def test_subsets_of_blocks(name, choose):
    case = Problem(name, choose)
    check_products(case, case.lin, case.x)


def test_further_overrides_are_used_and_stay_fixed():
    net, x = zoo.build("mlp")
    other, _ = zoo.build("mlp", seed=1)
    weights = dict(other.named_parameters())
    lin = Linearization(Network(net), weights, find_blocks(net)[1:])
    close(lin.output(x), other(x).detach())
    close(lin.mode, torch.cat([other[2].weight.flatten(), other[2].bias]).detach())
    close(lin.jacobian(x), zoo.dense_jacobian(other, x, ["2.weight", "2.bias"]))


def test_a_path_that_the_trial_run_did_not_see():
    def wiring(m, x):
        h = m.inner(x.transpose(0, 1)).transpose(0, 1) if x.shape[1] > 1 else m.inner(x)
        return m.inner(h.tanh()).sum(1) if x.shape[1] > 1 else h.sum(1)

    net = zoo.Wired(wiring, inner=nn.Linear(2, 2)).double()
    lin = linearize(net)
    for steps in (1, 6):
        x = torch.randn(6, steps, 2, dtype=torch.float64)
        close(lin.jacobian(x), zoo.dense_jacobian(net, x, lin.layout.shapes))


def test_rows_are_told_from_an_axis_of_the_same_length():
    net, x = zoo.build("rearranged", rows=5)
    lin = linearize(net)
    close(lin.jacobian(x), zoo.dense_jacobian(net, x, lin.layout.shapes))
    assert len(list(lin.tapes(x))) == 1


@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 3), lambda: nn.Conv1d(3, 3, 1)])
def test_work_in_place_on_an_inner_layers_output(layer):
    def wiring(m, x):
        h = m.second(m.first(x)).relu_()
        return m.third(h).mul_(2).sum(1)

    net = zoo.Wired(wiring, first=layer(), second=layer(), third=layer()).double()
    lin, x = linearize(net), torch.randn(6, 3, 3, dtype=torch.float64)
    close(lin.jacobian(x), zoo.dense_jacobian(net, x, lin.layout.shapes))


def test_experts_that_see_only_some_rows():
    def wiring(m, x):
        output, chosen = m.shared(x), x[:, 0] > 0
        output[chosen] += m.expert(x[chosen]).tanh()
        return output

    net = zoo.Wired(wiring, shared=nn.Linear(2, 3), expert=nn.Linear(2, 3)).double()
    lin, x = linearize(net), torch.randn(8, 2, dtype=torch.float64)
    for rows in (x.abs(), x):
        close(lin.jacobian(rows), zoo.dense_jacobian(net, rows, lin.layout.shapes))


def test_layers_under_no_grad_have_no_derivative_on_either_side():
    def wiring(m, x):
        with torch.no_grad():
            h = m.frozen(x)
        return m.head(h)

    net = zoo.Wired(wiring, frozen=nn.Linear(2, 2), head=nn.Linear(2, 3)).double()
    lin, x = linearize(net), torch.randn(6, 2, dtype=torch.float64)
    jacobian = zoo.dense_jacobian(net, x, lin.layout.shapes).flatten(0, 1)
    vector = torch.randn(1, lin.layout.size, dtype=torch.float64)
    close(GGN(lin, lambda: [x], UNIT).multiply(vector), vector @ jacobian.T @ jacobian)


def test_a_custom_function_that_is_differentiable_only_once():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    layers = {"inner": nn.Linear(2, 2), "head": nn.Linear(2, 3)}
    net = zoo.Wired(lambda m, x: m.head(Cube.apply(m.inner(x))), **layers).double()
    lin, x = linearize(net), torch.randn(6, 2, dtype=torch.float64)
    vector = torch.randn(lin.layout.size, dtype=torch.float64)
    close(lin.jvp(x, vector[None])[0], zoo.dense_jacobian(net, x, lin.layout.shapes) @ vector)


def test_inputs_and_global_switches_are_left_alone():
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 3))
    x = torch.randn(6, 2)
    before, state = x.clone(), torch.get_rng_state()
    linearize(net).jacobian(x)
    case = Problem("lstm")
    case.lin.jvp(case.x, case.lin.mode[None])
    assert torch.equal(x, before)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()


def test_bad_problems_are_refused():
    x = torch.randn(6, 2)
    mixing = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.raises(IncompatibleError, match="other rows"):
        linearize(mixing).jacobian(x)
    with pytest.raises(IncompatibleError, match="first axis"):
        linearize(nn.Sequential(nn.Linear(2, 3), nn.Flatten(0))).output(x)
    net = nn.Linear(2, 3)
    with pytest.raises(IncompatibleError, match="'bias'"):
        Linearization(Network(net), {"weight": net.weight}, find_blocks(net))
    with pytest.raises(DataError, match="no rows"):
        linearize(net).output(x[:0])
