"""vLLM's offline engine. It reserves most of the device up front, so its peak memory says little."""

from collections.abc import Sequence

from vllm import LLM, SamplingParams

from benchmarks.workload import GROUP_SIZE, TEMPERATURE, TOP_P, Batch, Timing, Work, timed


def sample(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    longest = max(len(each.ids) for batch in batches for each in batch)
    engine = LLM(work.model, dtype=work.dtype, max_model_len=longest + work.new_tokens, enable_prefix_caching=True)

    def run(work: Work, batch: Batch) -> int:
        settings = SamplingParams(
            n=GROUP_SIZE,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            max_tokens=work.new_tokens,
            ignore_eos=True,
            detokenize=False,
        )
        results = engine.generate([{"prompt_token_ids": list(each.ids)} for each in batch], settings, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return timed(work, batches, run)
