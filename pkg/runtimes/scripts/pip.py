"""Stands in for pip, and loads the base interpreter's.

A venv then needs no copy of its own, and sees nothing else of the base. A pip
that is installed into the venv is a package, so it takes precedence over this.
"""

import glob
import importlib.machinery
import importlib.util
import runpy
import site
import sys
import sysconfig
import types


def load_pip() -> types.ModuleType:
    places = site.getsitepackages([sys.base_prefix])
    for wheels in (
        sysconfig.get_path("stdlib") + "/ensurepip/_bundled",
        "/usr/share/python-wheels",
    ):
        places += glob.glob(glob.escape(wheels) + "/pip-*.whl")
    spec = importlib.machinery.PathFinder.find_spec("pip", places)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(
            f"the Python in {sys.base_prefix} has no pip; on Debian, install python3-venv",
            name="pip",
        )
    if not hasattr(spec.loader, "exec_module"):  # a wheel, before Python 3.10
        return spec.loader.load_module("pip")
    module = sys.modules["pip"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


sys.modules.pop("pip", None)
load_pip()
if __name__ == "__main__":
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
