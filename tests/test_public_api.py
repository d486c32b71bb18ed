"""The public surface is a promise, so it is written down in public_api.txt.

After adding to it on purpose, run `python -m tests.test_public_api` to write the file again. A line
that goes or changes there, other than by a new argument at its end, breaks programs.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

from pyrobnn import Method, cli
from pyrobnn.study import arms, model, stages, study_file, transfer_priors
from pyrobnn.study.datasets import Data

HERE = Path(__file__).parent
MANUAL = (HERE.parent / "mkdocs.yml").read_text(encoding="utf-8")
HIDDEN = [re.compile(pattern) for pattern in re.findall(r'- "!(.*)"', MANUAL)]
MODULES = ("", ".diagnostics", ".inference", ".sklearn", ".study")
TABLES = (
    study_file.Study,
    Data,
    model.Model,
    arms.Arm,
    transfer_priors.Learned,
    transfer_priors.Centered,
)
TABLES += (stages.Pretrain, stages.Sweep, stages.Transfer, stages.Certify)


def spell(name, function):
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"


def members(name, kind):
    for key, member in vars(kind).items():
        overrides = issubclass(kind, Method) and hasattr(kind.__base__, key)
        if overrides or any(pattern.search(key) for pattern in HIDDEN):
            continue
        if isinstance(member, property):
            yield f"{name}.{key}"
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            yield spell(f"{name}.{key}", getattr(kind, key))


def surface():
    for module in (importlib.import_module(f"pyrobnn{part}") for part in MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            yield name if is_error or inspect.ismodule(value) else spell(name, value)
            yield from members(name, value) if inspect.isclass(value) else ()
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"pyrobnn {name} {' '.join(option.opts[0] for option in command.params)}"
    for table in TABLES:
        yield f"[{table.__name__}] {' '.join(field.name for field in dataclasses.fields(table))}"


def test_the_public_surface_is_the_one_on_record():
    assert list(surface()) == (HERE / "public_api.txt").read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    (HERE / "public_api.txt").write_text("\n".join(surface()) + "\n", encoding="utf-8")
