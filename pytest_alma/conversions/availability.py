"""Where a conversion runs on this machine, or why it cannot."""

from __future__ import annotations

import os
import shutil
import sysconfig
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from .. import scenarios
from ..errors import Unavailable, fixable
from ..system import machine
from .chain import Conversion
from .step import Package, Program, Step

_INSTALL_XLA = 'pip install "pytest-alma[xla]"'


@dataclass(frozen=True)
class Placement:
    """`note` says so when the device is not the one that was wanted."""

    device: str
    note: str | None = None


def place(conversion: Conversion, requested: str | None = None, allow_override: bool = True) -> Placement:
    """Choose the device, or raise Unavailable with what is missing and how to get it."""
    if requested and not machine.has_device(requested):
        fix = f": {_INSTALL_XLA}" if requested == "xla" else ""
        raise fixable(f"device {requested} was asked for, and this machine has none{fix}")
    wanted = requested or machine.best_device()
    placement = Placement(wanted)
    if machine.device_type(wanted) not in conversion.devices:
        placement = _elsewhere(conversion, wanted, allow_override)
    _require_software(conversion, machine.device_type(placement.device))
    return placement


def require_scenario(conversion: Conversion, scenario: str) -> None:
    spec = scenarios.SPECS[scenario]
    if step := next((one for one in conversion.steps if (spec.steps_of or spec.name) not in one.scenarios), None):
        uses = " and ".join(
            one.entry + one.condition for name, one in scenarios.SPECS.items() if name in step.scenarios
        )
        advice = f"; it is for {uses}" if spec is scenarios.DEFAULT else ""
        raise Unavailable(f"{step.name} {spec.inability_of_ranks if step.spreads else spec.inability}{advice}")


def installed_name(package: Package) -> str | None:
    return next((name for name in (package.name, *package.alternatives) if machine.installed_version(name)), None)


def suits_torch(step: Step) -> bool:
    installed = step.torch and machine.installed_version("torch")
    return not installed or SpecifierSet(step.torch).contains(installed, prereleases=True)


def untested_versions(conversion: Conversion, device: str) -> str:
    """Sentences that name installed versions outside the declared ranges, each with a leading space."""
    sentences = []
    for package in conversion.packages(machine.device_type(device)):
        name = installed_name(package)
        version = name and machine.installed_version(name)
        if version and not SpecifierSet(package.tested).contains(version, prereleases=True):
            fix = f'pip install "{name}{package.tested}"'
            sentences.append(f" {name} {version} is outside the range that this step was written for: {fix}.")
    return "".join(sentences)


def search_path() -> str:
    """PATH, and then this environment's own programs, which are not on it unless it was activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def find_program(program: Program) -> str | None:
    named = program.variable and os.environ.get(program.variable)
    found = (shutil.which(command, path=search_path()) for command in ([named] if named else program.commands))
    return next(filter(None, found), None)


def _elsewhere(conversion: Conversion, wanted: str, allow_override: bool) -> Placement:
    supported = " or ".join(conversion.devices)
    device = next(filter(machine.has_device, conversion.devices), None)
    if device is None:
        if conversion.devices == ("xla",):
            raise fixable(f"needs torch-xla: {_INSTALL_XLA}")
        raise Unavailable(f"needs a {supported.upper()} device, and this machine has none")
    if not allow_override:
        raise Unavailable(f"runs only on {supported}, not on {wanted}, and allow_device_override is false")
    return Placement(device, f"ran on {device}, because it does not support {wanted}")


def _require_software(conversion: Conversion, device_type: str) -> None:
    _require_torch(conversion, device_type)
    missing = [package for package in conversion.packages(device_type) if installed_name(package) is None]
    if missing:
        extras = ",".join(dict.fromkeys(package.extra for package in missing if package.extra))
        targets = [f'"pytest-alma[{extras}]"'] if extras else []
        targets += [p.name for p in missing if not p.extra]
        raise fixable(f"needs {', '.join(p.name for p in missing)}: pip install {' '.join(targets)}")
    for program in conversion.programs(device_type):
        if find_program(program) is None:
            raise fixable(f"needs {program.description}: {program.install}")


def _require_torch(conversion: Conversion, device_type: str) -> None:
    """Before the packages, which would be of no use."""
    for step in conversion.steps:
        if not suits_torch(step):
            extras = ",".join(dict.fromkeys(package.extra for package in conversion.packages(device_type)))
            fix = f'pip install "torch{step.torch}" "pytest-alma[{extras}]"'
            raise fixable(f"does not work with torch {machine.installed_version('torch')}: {fix}")
