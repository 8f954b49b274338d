"""Teaches SmolLM2-135M-Instruct to use a calculator: first by SFT, and then by RL on more kinds of question.

python examples/calculator/train.py
python examples/calculator/train.py --no-tool    # the same recipe, in which the model must work sums out itself
"""

import argparse
import ast
import operator
import random
from fractions import Fraction
from pathlib import Path

import rlvr

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
WORDINGS = {
    "+": ["Add {a} and {b}.", "Increase {a} by {b}.", "Ann has {a} coins and finds {b} more. How many has she now?"],
    "-": ["Subtract {b} from {a}.", "What is {b} less than {a}?", "Of {a} birds, {b} fly away. How many are left?"],
    "*": ["Multiply {a} by {b}.", "What is the product of {a} and {b}?", "How many pens are in {b} boxes of {a}?"],
    "/": ["Divide {a} by {b}.", "How often does {b} go into {a}?", "Share {a} nuts among {b} children. How many each?"],
}


def calculate(expression: str) -> str:
    """Evaluates arithmetic.

    Args:
        expression: Whole numbers, with + - * / and brackets.
    """

    def value(node):
        match node:
            case ast.Constant(int(number)):
                return Fraction(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
                return OPERATORS[type(sign)](value(left), value(right))
        raise ValueError("Use only whole numbers and + - * /")

    return str(value(ast.parse(expression.strip(), mode="eval").body))


def sums(count):
    """Each is (a, sign, b), with a whole answer. No pair of numbers comes twice."""
    rng = random.Random(1)
    pairs = rng.sample([(a, b) for a in range(100, 1000) for b in range(11, 100)], count)
    signs = list(WORDINGS) * count
    return [(a * b if sign == "/" else a, sign, b) for (a, b), sign in zip(pairs, signs, strict=False)]


def demonstration(index, a, sign, b, with_tool):
    """Only the first two wordings of each operation are shown, and never its story."""
    question, expression = WORDINGS[sign][index // 4 % 2].format(a=a, b=b), f"{a} {sign} {b}"
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    asking = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": calculate(expression)}]
    answer = {"role": "assistant", "content": f"\\boxed{{{calculate(expression)}}}"}
    return {"messages": [{"role": "user", "content": question}, *asking * with_tool, answer]}


def problems(chosen):
    """A third of them are stories."""
    return [
        {"problem": WORDINGS[sign][index % 3].format(a=a, b=b), "answer": calculate(f"{a} {sign} {b}")}
        for index, (a, sign, b) in enumerate(chosen)
    ]


def main(model, with_tool, folder, sft_steps=16, rl_steps=10, held_out=96):
    chosen = sums(1200)
    demonstrations = [demonstration(index, *own, with_tool) for index, own in enumerate(chosen[:120])]
    train, dev = problems(chosen[120:1080]), problems(chosen[1080:])[:held_out]
    tools = [calculate] if with_tool else []
    shared = {
        "model.chat_template": Path(__file__).with_name("template.jinja"),  # SmolLM2's own knows no tools
        "prompt.template": "{problem}",
        "prompt.chat": True,
        "rollout.max_new_tokens": 48,
        "env.max_turns": 2,
        "env.max_tokens": 160,
        "wandb.mode": "disabled",
    }
    start = rlvr.evaluate(model=model, data=dev, tools=tools, settings=shared | {"run.dir": folder / "start"})

    settings = {"train.steps": sft_steps, "train.prompts_per_step": 4, "optim.lr": 1e-4, "optim.decay": "linear"}
    taught = rlvr.sft(
        model=model, data=demonstrations, tools=tools, settings=shared | settings | {"run.dir": folder / "sft"}
    )

    settings = {"train.steps": rl_steps, "train.prompts_per_step": 6, "rollout.group_size": 4, "optim.lr": 2e-5}
    settings |= {"rollout.temperature": 1.0, "eval.every": rl_steps, "run.dir": folder / "rl"}
    run = rlvr.train(model=taught.last, data=train, dev_data=dev, tools=tools, settings=shared | settings)

    for stage, scores in (("at the start", start), ("after SFT", run.evals[0]), ("after RL", run.evals[-1])):
        print(f"Held-out accuracy {stage}: {scores['accuracy']:.1%}")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-tool", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    main(given.model, not given.no_tool, Path("checkpoints", "no-calculator" if given.no_tool else "calculator"))
