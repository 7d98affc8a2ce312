"""Estimate a model's parameters from data, and say how far the answer can be trusted.

The public names are listed in `__init__.pyi`, and each is imported at its first use.
"""

import lazy_loader

# lazy_loader takes a nested module for an attribute, which it is only once it has been imported.
from jaxid.regression import regressors  # noqa: F401
from jaxid.solvers import methods  # noqa: F401

__version__ = "0.1.1"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
