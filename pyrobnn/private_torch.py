"""Every use of torch beyond its public API. Tests hold each equal to its public equivalent."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

tree_leaves, tree_structure = _pytree.tree_leaves, _pytree.tree_structure
tree_unflatten = _pytree.tree_unflatten
_aten = torch.ops.aten
_VIEWS = tuple(  # these change nothing if the shape stays
    getattr(_aten, name).default for name in ("view", "_unsafe_view", "expand", "alias", "detach")
)


def adam_step(
    parameters: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    step: int,
    lr: float,
    betas: tuple[float, float],
) -> None:
    """Run the kernel of `torch.optim.Adam`, whose bookkeeping costs a small network's step."""
    count = parameters.new_full((), step, dtype=torch.float32)
    tensors: Any = [parameters], [gradient], [mean], [square], [], [count]
    plain: dict[str, Any] = {"eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    torch._fused_adam_(*tensors, lr=lr, beta1=betas[0], beta2=betas[1], **plain)


def relu_backward(slope: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Multiply `slope` in place by the derivative of the ReLU that took `before` to `after`."""
    return _aten.threshold_backward.grad_input(slope, after, 0, grad_input=slope)


def tanh_backward(slope: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Likewise for tanh."""
    return _aten.tanh_backward.grad_input(slope, after, grad_input=slope)


def silu_backward(slope: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Likewise for SiLU."""
    return _aten.silu_backward.grad_input(slope, before, grad_input=slope)


def unwrapped(tensor: Tensor) -> Tensor:
    """Return a tensor from within `vmap` or `grad` as a plain one, with its mapped axes."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def record_operations(
    function: Callable[..., tuple[Tensor, ...]], arguments: tuple[Tensor, ...]
) -> tuple[Callable[..., Tensor], ...]:
    """Run `function` once; return, for each of its results, a replay of the operations behind it.

    What does not depend on the arguments is computed now. Raises `RuntimeError` if Python reads a
    number that does depend on them, since the replay could not follow that.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    first = make_fx(function, _error_on_data_dependent_ops=False)(*arguments)
    # Without operations in place, any one can be dropped or done ahead.
    pure = torch.func.functionalize(first)
    whole = make_fx(lambda *given: pure(*given), _error_on_data_dependent_ops=False)(*arguments)
    run = torch.fx.Interpreter(whole, garbage_collect_values=False)
    run.run(*arguments)
    varying: set[Any] = set()
    for node in whole.graph.nodes:
        is_shaped = node.target in (_aten.ones_like.default, _aten.zeros_like.default)
        if node.op == "placeholder" or (varying & set(node.all_input_nodes) and not is_shaped):
            varying.add(node)
            if node.target is _aten._local_scalar_dense.default:
                raise RuntimeError("The function branches on its arguments.")
    *nodes, output = whole.graph.nodes

    def replay(result: Any) -> Callable[..., Tensor]:
        graph, constants, copies = torch.fx.Graph(), {}, dict[Any, Any]()

        def copy_of(node: Any) -> Any:
            if node not in copies:
                constants[node.name] = run.env[node]
                copies[node] = graph.get_attr(node.name)
            return copies[node]

        for node in (node for node in nodes if node in varying):
            is_idle = node.target in _VIEWS and run.env[node].shape == run.env[node.args[0]].shape
            copies[node] = copy_of(node.args[0]) if is_idle else graph.node_copy(node, copy_of)
        graph.output(copy_of(result))
        module = torch.fx.GraphModule(constants, graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module.forward

    return tuple(map(replay, output.args[0]))
