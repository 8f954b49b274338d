"""The built-in tool `python`: the model's code runs in the sandbox of the code tests, in a new process each time."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

from rlvr.config.rewards import CodeConfig
from rlvr.envs.tools import Tool, make_tool
from rlvr.rewards.code.sandbox import Sandbox

MAX_SHOWN = 4000  # characters of output; of more, the start and the end are shown
_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-f]+")  # in an object's repr. It would differ when the call is repeated.
_LIMITS = {"timeout": "The code ran out of time.", "memory": "The code ran out of memory."}
# As in a notebook, a last line that is an expression is shown.
_PROGRAM = f"""
import ast, io, json, os, sys, types

code, failed = json.load(sys.stdin), False
sys.stdout = sys.stderr = output = io.StringIO()
sys.stdin = io.StringIO()
sys.modules["__main__"] = cell = types.ModuleType("__main__")
try:
    tree = ast.parse(code, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), vars(cell))
    if last and (value := eval(compile(ast.Expression(last.value), "<code>", "eval"), vars(cell))) is not None:
        output.write(repr(value))
except BaseException as error:
    if failed := not (isinstance(error, SystemExit) and not error.code):
        output.write((type(error).__name__ + ": " + str(error)).removesuffix(": "))
text = output.getvalue().rstrip("\\n")
if len(text) > {MAX_SHOWN}:
    text = text[: {MAX_SHOWN // 2}] + "\\n...\\n" + text[-{MAX_SHOWN // 2} :]
os.write(1, b"\\n" + json.dumps([failed, text]).encode())
os._exit(0)
"""


def python_tool(config: CodeConfig) -> Tool:
    sandbox, processes = Sandbox(config), ThreadPoolExecutor(os.cpu_count())

    async def python(code: str) -> str:
        """Runs Python code and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program. It can import the standard library.
        """
        running = processes.submit(sandbox.run, _PROGRAM, json.dumps(code), "the model's code")
        failure, printed = await asyncio.wrap_future(running)
        try:
            failed, output = json.loads(printed.rpartition("\n")[2])
            output = _ADDRESS.sub("...", output[: MAX_SHOWN + len("\n...\n")])
        except (ValueError, TypeError, LookupError, RecursionError):  # the code can write anything there
            failed, output = True, _LIMITS.get(failure or "", "The code ended without a result.")
        if failed:
            raise RuntimeError(output)
        return output

    return make_tool("python", python, {"version": "1", "seconds": config.seconds, "memory_mib": config.memory_mib})
