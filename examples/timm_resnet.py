"""A pretrained timm ResNet18 with a new, Bayesian head for CIFAR-10.

PYROBNN_DATA=DIR python examples/timm_resnet.py    # needs the "examples" extra
"""

import timm
import torch

import pyrobnn as pb
from pyrobnn.study.datasets import Data, load_split

split = load_split(Data(source="cifar10-subset", train_rows=500, test_rows=1000), 0)


def prepare(images, labels):
    """Enlarge the images and standardise them as ImageNet's were."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.nn.functional.interpolate(images, size=96, mode="bilinear") - mean) / std, labels


train, test = prepare(*split.train), prepare(*split.test)
torch.manual_seed(0)
net = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)

priors = {"fc": pb.Isotropic(), "*": pb.Frozen()}
model = pb.BNN(net, priors, likelihood=pb.Categorical())
posts = {"map": pb.fit(model, train, pb.MAP()), "laplace": pb.fit(model, train, pb.Laplace())}
for name, post in posts.items():
    print(name, pb.diagnostics.evaluate(post, test))
