"""transformers' `generate`, on the whole batch at once."""

from collections.abc import Sequence

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workload import GROUP_SIZE, TEMPERATURE, TOP_P, Batch, Timing, Work, timed


def sample(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).to(work.device)
    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.generation_config.eos_token_id = None

    def run(work: Work, batch: Batch) -> int:
        inputs = tokenizer([each.text for each in batch], padding=True, return_tensors="pt").to(work.device)
        sequences = model.generate(
            input_ids=inputs.input_ids,
            attention_mask=inputs.attention_mask,
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            top_k=0,
            num_return_sequences=GROUP_SIZE,
            max_new_tokens=work.new_tokens,
            pad_token_id=tokenizer.pad_token_id,
        )
        return sequences[:, inputs.input_ids.shape[1] :].numel()

    return timed(work, batches, run)
