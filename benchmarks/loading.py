"""Times the load of a file in DAPO-Math's shape, from Parquet to tokenised prompts.

    python benchmarks/loading.py [--rows 1800000] [--distinct 17000] [--model NAME]

Each row has a chat prompt, `reward_model.ground_truth` and an `extra_info.index` of its own. A third of the answers are
fractions. The load must take under a minute of CPU time.
"""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parents[1]))

from rlvr.config.inputs import DataConfig, PromptConfig
from rlvr.data.dataset import load_dataset
from rlvr.rewards.boxed import BoxedReward

MOST_SECONDS = 60
WRAPPER = (
    "Work out the problem below one step at a time. Your response must end with a line that gives the answer to the "
    "problem and nothing else, written inside a box.\n\n{}\n\nDo not forget the box on the last line."
)
WORDS = r"let find the sum of all integers $n$ such that triangle $ABC$ has area $\frac{a}{b}$ where $x^2+y^2$ is prime"


def write_file(path: Path, rows: int, distinct: int) -> None:
    rng = random.Random(0)
    texts = [f"Problem {number}: " + " ".join(rng.choices(WORDS.split(), k=55)) for number in range(distinct)]
    answers = [rf"\frac{{{number}}}{{{number + 7}}}" if number % 3 == 0 else str(number) for number in range(distinct)]
    problems = pyarrow.table(
        {
            "data_source": ["math_dapo"] * distinct,
            "prompt": [[{"content": WRAPPER.format(text), "role": "user"}] for text in texts],
            "ability": ["MATH"] * distinct,
            "reward_model": [{"ground_truth": answer, "style": "rule"} for answer in answers],
        }
    )
    table = problems.take([rng.randrange(distinct) for _ in range(rows)])
    indices = pyarrow.array([{"index": str(uuid.UUID(int=rng.getrandbits(128)))} for _ in range(rows)])
    pyarrow.parquet.write_table(table.append_column("extra_info", indices), path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--distinct", type=int, default=17_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "train.parquet")
        # In a process of its own, so that its memory is not counted.
        writer = multiprocessing.get_context("spawn").Process(
            target=write_file, args=(path, arguments.rows, arguments.distinct)
        )
        writer.start()
        writer.join()

        from rlvr.data.prompts import encode_dataset
        from rlvr.models.folder import open_model

        folder = open_model(arguments.model)
        memory, start = peak_gib(), time.process_time()
        problems = load_dataset(DataConfig(path=str(path)), BoxedReward(), {})
        loaded = time.process_time()
        prompts = encode_dataset(problems, PromptConfig(), folder, 512)
        end = time.process_time()
    print(f"{len(prompts.train):,} prompts, {len({prompt.problem.text for prompt in prompts.train}):,} distinct")
    print(f"CPU time: {loaded - start:.1f} s to read and {end - loaded:.1f} s to tokenise, {end - start:.1f} s in all")
    print(f"Peak memory: {peak_gib():.2f} GiB, of which {memory:.2f} GiB was in use before")
    return int(end - start >= MOST_SECONDS or len(prompts.train) != arguments.rows)


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


if __name__ == "__main__":
    sys.exit(main())
