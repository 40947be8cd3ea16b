"""pyverbs' constants in one namespace, wherever its release and its Cython have put them."""

from enum import EnumType
from types import SimpleNamespace

try:
    from pyverbs import enums as _module
except ImportError:  # from release 59
    from pyverbs import libibverbs_enums as _module

enums = SimpleNamespace(**vars(_module))
for _group in vars(_module).values():
    if isinstance(_group, EnumType):  # from Cython 3.1, members are not copied into the module
        vars(enums).update(_group.__members__)
