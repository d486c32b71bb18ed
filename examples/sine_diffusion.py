"""Sampled Laplace, linearised Laplace and Laplace diffusion on a sine, side by side.

python examples/sine_diffusion.py [PICTURE]
"""

import sys
import warnings

import torch
from matplotlib.figure import Figure

import pyrobnn as pb

torch.manual_seed(0)
x = torch.rand(50, 1)
y = torch.sin(5 * x[:, 0] + 1) + 0.1 * torch.randn(50)
grid = torch.linspace(-1, 2, 300)[:, None]

net = pb.MLP(1, 1, hidden=[10, 10], activation="tanh")
settings = {"prior": pb.Isotropic(1.0), "likelihood": pb.Gaussian(0.1)}
trained = pb.fit(pb.BNN(net, **settings), (x, y), pb.MAP(epochs=3000))
net.load_state_dict(trained.weights(1)[0])
model, at_mode = pb.BNN(net, **settings), trained.predict(x).mean

methods = {
    "Sampled Laplace": pb.Laplace(predictive="sampled"),
    "Linearised Laplace": pb.Laplace(),
    "Diffusion at its defaults": pb.LaplaceDiffusion(num_samples=30),
    "The walk alone, at rank 10": pb.LaplaceDiffusion(num_samples=30, rank=10),
}
warnings.simplefilter("ignore", pb.PyroBNNWarning)  # two of the four underfit, and would say so
figure = Figure(figsize=(11, 2.8), layout="constrained")
print(f"{'':26}{'change on the data':>20}{'spread outside':>16}")
for ax, (name, method) in zip(figure.subplots(1, 4, sharey=True), methods.items(), strict=True):
    post = pb.fit(model, (x, y), method, pretrained=True)
    change = (post.sample_functions(x, 30) - at_mode).square().mean().sqrt()
    outside = post.predict(torch.tensor([[-1.0], [-0.5], [1.5], [2.0]])).epistemic_std.mean()
    print(f"{name:26}{change:20.3f}{outside:16.3f}")

    ax.plot(grid, post.sample_functions(grid, 30).T, color="#2f6fde", alpha=0.3, linewidth=0.8)
    ax.plot(x, y, ".", color="#1d2433", markersize=4)
    ax.set(title=name, xlabel="x", xlim=(-1, 2), ylim=(-4, 4))
    ax.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "sine-diffusion.png", dpi=90)
