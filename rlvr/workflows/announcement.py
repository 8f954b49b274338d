"""What a run says before its first step, with warnings of what is allowed but seldom meant."""

from rlvr.console import say, warn
from rlvr.plan import Plan


def announce(plan: Plan) -> None:
    data, setup = plan.data, plan.setup()
    processes = f", in {plan.ranks.size} processes" if plan.ranks.size > 1 else ""
    say(f"Model: {plan.folder.name}, in {setup['dtype']} on {setup['device_name']}{processes}")
    say(f"Problems: {len(data.train)} for training, {len(data.dev)} for development, {len(data.sealed)} sealed")
    if data.dropped:
        warn(f"Rows left out: {len(data.dropped)}, listed in a run's manifest.json. The first is {data.dropped[0]}.")
    if plan.config.train.prompts_per_step < plan.ranks.size:
        warn(f"Some processes have no problem to sample. Raise train.prompts_per_step to {plan.ranks.size} or more.")
    if not plan.folder.tokenizer.stop_ids:
        warn("The model names no end-of-text token, so every rollout will run to rollout.max_new_tokens.")
    tokenizer = plan.folder.tokenizer
    if tokenizer.is_chat(plan.config.prompt, data.train[0].problem.messages) and tokenizer.runs_past_its_turn:
        warn(
            "The token that ends a turn in this model's chat template is not one of its stop tokens, so rollouts will "
            "run on into further turns. Use an instruct model, or add it to eos_token_id in generation_config.json."
        )
    if "\\n" in plan.config.prompt.template.replace("\\ne", "") and "\n" not in plan.config.prompt.template:
        warn("The \\n in prompt.template is two characters, not a line break. For several lines, use prompt.file.")
