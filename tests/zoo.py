"""Small networks that between them use every layer and habit that curvature must survive.

`build(name)` gives a seeded network in eval mode with inputs for it. Each has three outputs a
row, of shape (rows, 3), except those in `SHAPED`.
"""

import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm


class Wired(nn.Module):
    """Named layers with a forward function `wiring(self, *inputs)`."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **named):
        return self.wiring(self, *inputs, **named)


class Standardised(nn.Linear):
    """A subclass whose forward is not the linear map of its weight."""

    def forward(self, x):
        return F.linear(x, self.weight / self.weight.norm(dim=1, keepdim=True), self.bias)


class Gained(nn.Linear):
    """A subclass that does more around a true linear map."""

    def forward(self, x):
        return super().forward(x.sin()) * 3


def floats(*shape):
    return lambda rows: torch.randn(rows, *shape)


def tokens(count, length):
    return lambda rows: torch.randint(count, (rows, length))


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), floats(4)


def conv():
    net = nn.Sequential(
        nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 2, bias=False),
        nn.GroupNorm(2, 4),
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    net[1].running_mean.normal_()
    net[1].running_var.uniform_(0.5, 2)
    return net, floats(2, 7, 6)


def conv1d():
    net = nn.Sequential(
        nn.Conv1d(2, 4, 4, padding="same", dilation=3, padding_mode="circular"),
        nn.ELU(inplace=True),
        nn.Conv1d(4, 6, 3, groups=2, stride=2),
        nn.Tanh(),
        nn.ConvTranspose1d(6, 1, 2),
        nn.Flatten(),
        nn.Linear(5, 3),
    )
    return net, floats(2, 10)


def conv3d():
    convs = nn.Conv3d(2, 2, 2, groups=2), nn.Tanh(), nn.Conv3d(2, 1, (1, 2, 1))
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(4, 3)), floats(2, 3, 3, 3)


def sequence():
    """In-place work on the output of a layer that runs along a sequence."""
    layers = {"inner": nn.Linear(2, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 3)}
    return Wired(lambda m, x: m.head(m.norm(m.inner(x).relu_()).mean(1)), **layers), floats(5, 2)


def rearranged():
    """Layers that see sequence-first and flattened inputs, with as many steps as trial rows."""

    def wiring(m, x):
        rows, steps = x.shape[:2]
        h = m.steps_first(x.transpose(0, 1)).tanh()
        h = m.inner_rows(h.flatten(0, 1)).tanh().view(steps, rows, -1).transpose(0, 1)
        return m.outer_rows(h.flatten(0, 1)).view(rows, steps, -1).cumsum(1).tanh().sum(1)

    layers = {"steps_first": (2, 4), "inner_rows": (4, 2), "outer_rows": (2, 3)}
    return Wired(wiring, **{name: nn.Linear(*size) for name, size in layers.items()}), floats(5, 2)


def embedding():
    """Padding, repeated tokens, and positions that are looked up once for all rows."""

    def wiring(m, ids):
        h = m.words(ids) + m.places(torch.arange(ids.shape[1], device=ids.device))
        return m.head(h.tanh().mean(1))

    layers = {"words": nn.Embedding(7, 4, padding_idx=0), "places": nn.Embedding(5, 4)}
    return Wired(wiring, **layers, head=nn.Linear(4, 3)), tokens(7, 5)


def lstm():
    layers = {"lstm": nn.LSTM(3, 4, batch_first=True), "head": nn.Linear(4, 3)}
    return Wired(lambda m, x: m.head(m.lstm(x)[0][:, -1]), **layers), floats(4, 3)


def gru():
    layers = {"gru": nn.GRU(2, 2, batch_first=True, bidirectional=True), "head": nn.Linear(4, 3)}
    return Wired(lambda m, x: m.head(m.gru(x)[0].mean(1)), **layers), floats(3, 2)


def transformer():
    """Keyword inputs with a padding mask."""

    def wiring(m, x, padding):
        return m.head(m.encoder(x, src_key_padding_mask=padding).mean(1))

    def inputs(rows):
        lengths = torch.randint(2, 5, (rows, 1))
        return {"x": torch.randn(rows, 4, 4), "padding": torch.arange(4) >= lengths}

    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return Wired(wiring, encoder=encoder, head=nn.Linear(4, 3)), inputs


def tied():
    """An embedding table that is also the output layer's weight."""
    words, head = nn.Embedding(3, 4, padding_idx=1), nn.Linear(4, 3)
    head.weight = words.weight
    net = Wired(lambda m, ids: m.head(m.words(ids).tanh().sum(1)), words=words, head=head)
    return net, tokens(3, 4)


def reused():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(4, 3)), floats(4)


def custom():
    """Subclasses, a reparametrised weight, a weight with a second use, and an unused layer."""

    def wiring(m, x, z):
        h = m.normed(m.gained(m.standardised(x).tanh()) + z).tanh()
        return m.head(h) + h @ m.head.weight.T.sin()

    net = Wired(
        wiring,
        standardised=Standardised(4, 3),
        gained=Gained(3, 2),
        normed=weight_norm(nn.Linear(2, 4)),
        unused=nn.Linear(2, 2),
        head=nn.Linear(4, 3),
    )
    return net, lambda rows: (torch.randn(rows, 4), torch.randn(rows, 2))


def sorting():
    """Rows that are reordered by their values, as before packing sequences."""

    def wiring(m, x):
        order = x[:, 0].argsort()
        return m.head(m.inner(x[order]).tanh()[order.argsort()])

    return Wired(wiring, inner=nn.Linear(2, 4), head=nn.Linear(4, 3)), floats(2)


def bag():
    """A layer with neither forward mode nor double backward."""
    return nn.Sequential(nn.EmbeddingBag(6, 4), nn.Tanh(), nn.Linear(4, 3)), tokens(6, 3)


def pixels():
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 1)), floats(
        1, 2, 3
    )


def squeezed():
    layers = {"inner": nn.Linear(2, 4), "head": nn.Linear(4, 1)}
    return Wired(lambda m, x: m.head(m.inner(x).tanh()).squeeze(), **layers), floats(2)


_PLAIN = (mlp, conv, conv1d, sequence, rearranged, embedding, lstm, transformer, tied, reused)
ZOO = {make.__name__: make for make in (*_PLAIN, custom, sorting, bag, pixels, squeezed)}
_MORE = {"conv3d": conv3d, "gru": gru}  # for the contract test alone
SHAPED = {"pixels": (3, 2, 3), "squeezed": ()}


def build(name, rows=7, dtype=torch.float64, seed=0):
    """Return the network `name` and `rows` rows of input: a tensor, a tuple or a dict."""

    def cast(part):
        return part.to(dtype) if part.is_floating_point() else part

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        net, inputs = (ZOO | _MORE)[name]()
        x = inputs(rows)
    if isinstance(x, dict):
        x = {key: cast(part) for key, part in x.items()}
    else:
        x = tuple(map(cast, x)) if isinstance(x, tuple) else cast(x)
    return net.to(dtype).eval(), x


def call(net, x):
    """Apply `net` to a tensor, a tuple or a dict of inputs."""
    if isinstance(x, dict):
        return net(**x)
    return net(*x) if isinstance(x, tuple) else net(x)


def dense_jacobian(net, x, names):
    """Return the (rows, outputs, weights) Jacobian for parameters `names`, by plain autograd."""
    parameters = [dict(net.named_parameters())[name] for name in names]
    output = call(net, x)
    rows = [
        torch.cat(
            [
                grad.flatten()
                for grad in torch.autograd.grad(
                    entry, parameters, retain_graph=True, materialize_grads=True
                )
            ]
        )
        for entry in output.flatten()
    ]
    return torch.stack(rows).unflatten(0, (len(output), -1))
