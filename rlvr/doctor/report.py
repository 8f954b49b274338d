"""The report. It is meant to be posted, so it names no person, machine or file, and no model but by its sizes."""

import getpass
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from rlvr.config import Config
from rlvr.console import say
from rlvr.doctor.fits import PROMPT_TOKENS, largest, least_needs, planned_run, qwen3_needs
from rlvr.doctor.limits import measure_limits
from rlvr.doctor.stand_in import QWEN3, qwen3, write_without_weights
from rlvr.doctor.timing import affordable_layers, time_work
from rlvr.engine.footprint import footprint_of
from rlvr.engine.memory import GIB
from rlvr.engine.parity import C_NEEDS, TRITON_NEEDS, Difference, c_differences, triton_differences
from rlvr.errors import UserError, first_line
from rlvr.hardware import computing_on, free_bytes, pick_device, pick_dtype
from rlvr.lab import TINY
from rlvr.lab.tiny import tiny_folder
from rlvr.models.folder import ModelFolder, open_model, with_lora
from rlvr.models.spec import DecoderSpec, decoder_spec
from rlvr.monitor.metrics import GAP_ALARM

_PACKAGES = "rlvr", "torch", "triton", "transformers", "bitsandbytes"
_SECRET = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)  # in an environment variable's name
_ROOT = r"(?!https://pytorch\.org)(?:\w+:|[~.*]+)?[/\\]"  # how a path or an address begins; our messages cite that one
_PATH = re.compile(rf"""(?<=['"]){_ROOT}[^'"]*|(?<![\w:/\\]){_ROOT}[^\s'"]+""")  # a quoted one may hold spaces


def doctor(config: Config) -> int:
    """Prints each line as soon as it is known, in case a kernel ends the process. Returns the exit status."""
    with TemporaryDirectory() as scratch:
        folder = with_lora(_open(config, Path(scratch, "shape")), config.lora, config.seed)
        return _Examination(config, folder, Path(scratch)).run()


class _Examination:
    def __init__(self, config: Config, folder: ModelFolder, scratch: Path) -> None:
        self._config, self._folder, self._scratch = config, folder, scratch
        self._failed: list[str] = []
        self._device, self._dtype = torch.device("cpu"), torch.float32

    def run(self) -> int:
        with self._section("Machine"):
            self._machine()
        if not self._failed:
            with computing_on(self._device):
                with self._section("Kernels"):
                    self._kernels()
                with self._section("Memory"):  # while nothing of ours holds any
                    self._memory()
                with self._section("Speed"):
                    self._speed()
        say(f"FAILED: {', '.join(dict.fromkeys(self._failed))}." if self._failed else "No check failed.")
        return int(bool(self._failed))

    @contextmanager
    def _section(self, title: str) -> Iterator[None]:
        """A fault in one hides no other."""
        say(title)
        try:
            yield
        except Exception as error:  # Triton, the C compiler and the driver each raise their own types
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, UserError):
                cause = cause.__cause__
            text = str(cause) if isinstance(cause, UserError) else f"{type(cause).__name__}: {first_line(cause)}"
            say(f"  FAILED: {anonymous(text)}")
            self._failed.append(title.lower())
        say("")

    def _machine(self) -> None:
        config, folder, spec = self._config, self._folder, self._folder.spec
        say(f"  {platform.system()} on {platform.machine()}, Python {platform.python_version()}")
        say(f"  {', '.join(_versions())}")
        cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        say(f"  CPU: {_processor()}, {cpu}, {psutil.virtual_memory().total / GIB:.0f} GiB")
        self._device = device = pick_device(config.device)
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            memory = f"{card.total_memory / GIB:.0f} GiB"
            say(f"  GPU: {card.name}, sm_{card.major}{card.minor}, {memory}, CUDA {torch.version.cuda}")
        self._dtype = dtype = pick_dtype(config.model.dtype, device)
        parameters = footprint_of(folder, device, dtype).parameters
        say(
            f"  Model: {folder.general.config.model_type} with {parameters / 1e6:,.1f} million parameters, "
            f"{spec.layers} layers of width {spec.hidden}, {spec.heads} heads and {spec.kv_heads} KV heads of size "
            f"{spec.head_dim}, {spec.vocab:,} tokens"
        )
        savings = {
            "lora.rank": folder.lora and folder.lora.rank,
            "model.quantize": folder.general.quantize,
            "optim.state": config.optim.state == "8bit" and "8bit",
        }
        chosen = "".join(f", {key}={value}" for key, value in savings.items() if value)
        say(f"  It runs on {device} in {str(dtype).removeprefix('torch.')}, on the {folder.backend} back end{chosen}")

    def _kernels(self) -> None:
        spec, device, dtype = self._folder.spec, self._device, self._dtype
        if self._config.rollout.kernels == "torch":
            return say("  Not checked, since rollout.kernels=torch uses the references themselves.")
        if device.type == "cpu" and sys.platform != "linux":
            return say("  There are none to check: the CPU has fast kernels only on Linux.")
        if not isinstance(spec, DecoderSpec):
            say("  This back end uses none of them, so they are checked at Qwen3-0.6B's shape.")
            spec = decoder_spec(qwen3("0.6B"))
        if device.type == "cuda":
            say(f"  Triton against torch. It needs {TRITON_NEEDS}.")
            differences = triton_differences(spec, device, dtype)
        else:
            say(f"  C against torch, in float32. It needs {C_NEEDS}.")
            differences = c_differences(spec)
        for difference in differences:
            self._verdict("kernels", difference)

    def _memory(self) -> None:
        config, device, dtype = self._config, self._device, self._dtype
        free = free_bytes(device)
        own, others = least_needs(self._folder.general, device, dtype), qwen3_needs(device, dtype)
        say(f"  {free / GIB:.1f} GiB are free. These are the plan's estimates, for prompts of {PROMPT_TOKENS} tokens.")
        say(f"  A run with your settings {planned_run(config, self._folder, device, dtype)}")
        say(f"  {'One group of 8 with 512 new tokens':36}{'This model':24}Largest Qwen3 that fits, up to 14B")
        for way, needed in own.items():
            verdict = f"{needed / GIB:.1f} GiB, {'fits' if needed <= free else 'too large'}"
            say(f"  {way:36}{verdict:24}{largest(others, way, free) or 'none'}")

    def _speed(self) -> None:
        config, folder, limits = self._config, self._folder, measure_limits(self._device, self._dtype)
        say(f"  The limits are {limits}.")
        layers = affordable_layers(folder, limits, self._device, self._dtype)
        if not layers:
            return say("  Nothing is timed, since one layer of this model would take over half of the free memory.")
        if layers < folder.spec.layers:
            say(
                f"  {layers} of the {folder.spec.layers} layers are timed, and the rates are scaled to the whole model."
            )
        if "kernels" in self._failed:
            say("  Timed on torch's kernels, to which a run would fall back.")
            config = replace(config, rollout=replace(config.rollout, kernels="torch"))
        for timed in time_work(config, folder, layers, limits, self._device, self._scratch):
            rate = timed.tokens / timed.seconds * layers / folder.spec.layers
            say(f"  {timed.work:26}{rate:10,.0f} tokens/s, {timed.floor / timed.seconds:.0%} of the limit")
            if timed.logprob_gap is not None:
                name = "log-probabilities, the sampler's against the update's"
                self._verdict("log-probabilities", Difference(name, timed.logprob_gap, GAP_ALARM[self._dtype]))

    def _verdict(self, kind: str, found: Difference) -> None:
        verdict = "ok" if found.acceptable else "FAILED"
        say(f"  {verdict:8}{found.name}: off by {found.size:.1e}, and {found.limit:.1e} is allowed")
        if not found.acceptable:
            self._failed.append(kind)


def anonymous(text: str) -> str:
    """A library's or a compiler's message, without what would tell who ran it, or where."""
    private = {value for name, value in os.environ.items() if _SECRET.search(name) and len(value) >= 8}
    private |= {platform.node(), platform.node().partition(".")[0]}
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name and no home
        private |= {getpass.getuser(), *([str(Path.home())] if Path.home().name else [])}
    for word in sorted(filter(None, private), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", "***", text, flags=re.IGNORECASE)
    return _PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], text)


def _open(config: Config, scratch: Path) -> ModelFolder:
    """No weight is downloaded, and for a Qwen3 nothing at all."""
    name = config.model.name
    if name == TINY:
        return tiny_folder(config.tiny, (), scratch)
    if (known := re.fullmatch(r"Qwen/Qwen3-(.+?)(?:-Base)?", name)) and known[1] in QWEN3:
        write_without_weights(scratch, qwen3(known[1]), words=1)
        return open_model(str(scratch), None, config.model)
    try:
        return open_model(name, config.model.revision, config.model)
    except UserError as error:
        raise UserError(f"{error} With no model named, the doctor needs neither files nor a network.") from error


def _versions() -> Iterator[str]:
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return named[1]
    return platform.processor() or "unknown"
