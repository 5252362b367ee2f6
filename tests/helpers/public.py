"""Everything that a user can name."""

import importlib
import importlib.util
import inspect

import convws

MODULES = ["convws", "convws.arena", "convws.nn", "convws.compat.scipy", "convws.compat.ndimage"]
if importlib.util.find_spec("torch"):
    MODULES.append("convws.compat.torch")


def members_of(kind):
    """Its own public methods and properties, not those of tuples, exceptions or torch's modules."""
    for base in kind.__mro__:
        if base.__module__.startswith("convws") and not hasattr(kind, "state_dict"):
            for name, member in vars(base).items():
                is_code = inspect.isroutine(member) or isinstance(member, property)
                is_field = name in getattr(kind, "_fields", ())
                if is_code and not is_field and (name[0] != "_" or name == "__call__"):
                    yield name, getattr(kind, name)


def public_things():
    stream = convws.Network(convws.nn.relu).stream()
    things = {"lease": type(convws.WorkspacePool().lease()), "stream": type(stream)}
    for module in map(importlib.import_module, MODULES):
        prefix = f"{module.__name__}.".removeprefix("convws.")
        things |= {prefix + name: getattr(module, name) for name in module.__all__}
    del things["__version__"]
    for name, kind in list(things.items()):
        if inspect.isclass(kind):
            things |= {f"{name}.{member}": thing for member, thing in members_of(kind)}
    del things["lease"], things["stream"]  # they have no names, but their methods do
    return dict(sorted(things.items()))


def describe(name, thing):
    """The name, and its parameters without their annotations."""
    if not callable(thing) or thing in (convws.WorkspaceError, convws.WorkspaceWarning):
        return name
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')
