"""A Bradley-Terry reward model: a decoder with a scalar head on its last token, and the folder that holds it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlvr.config.inputs import Example, PromptConfig
from rlvr.errors import RewardError, UserError, first_line
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder, content_sha256
from rlvr.rewards.contracts import contract, digest
from rlvr.rewards.extraction import last_box
from rlvr.rewards.judges.reading import check_whole, final_states, load_judge, too_little_room
from rlvr.types import Problem, Verdict

VERSION = 1
RECORD = "reward_model.json"
_RECOMPUTE_ABOVE = 2048  # tokens in one pass


@dataclass(frozen=True)
class Scorer:
    folder: ModelFolder
    model: Decoder
    prompt: PromptConfig  # of the run that it learns from, whatever a later run's is
    head: Tensor  # [hidden]

    def fault(self, problem: Problem, cap: int = 1) -> str | None:
        """`cap` is the most tokens that a response may have."""
        if not (prefix := self._prompt_ids(problem)):
            return "the reward model's tokenizer finds no token in its prompt"
        return too_little_room(self.folder.spec.context - len(prefix), cap + 1)  # a stop token follows it

    def scores(self, problem: Problem, responses: Sequence[str]) -> Tensor:
        tokenizer, prefix = self.folder.tokenizer, self._prompt_ids(problem)
        read = [tokenizer.encode_response(response, chat=False) for response in responses]
        check_whole(max(map(len, read)), self.folder.spec.context - len(prefix), problem)
        recompute = torch.is_grad_enabled() and sum(map(len, [prefix, *read])) > _RECOMPUTE_ABOVE
        return final_states(self.model, prefix, read, recompute) @ self.head

    def save(self, path: Path, threshold: float, training: Mapping[str, Any]) -> None:
        self.folder.export(path, dict(self.model.named_parameters()))
        record = {"version": VERSION, "training": training, "prompt": asdict(self.prompt), "threshold": threshold}
        (path / RECORD).write_text(json.dumps({**record, "head": self.head.tolist()}, indent=2), encoding="utf-8")

    def _prompt_ids(self, problem: Problem) -> tuple[int, ...]:
        return self.folder.tokenizer.encode(problem, self.prompt).ids


class RewardModel:
    """Pairs fix only differences of scores, so the reward is the score less a threshold between pass and fail."""

    needs_reference = False
    reads_transcripts = True

    def __init__(self, path: str | None, device: torch.device, cap: int) -> None:
        if path is None:
            raise UserError("The reward reward_model needs judge.reward_model, a folder that rlvr reward-model wrote.")
        self._cap, (stored, prompt, head, self._threshold) = cap, _read_record(path)
        folder, model = load_judge("judge.reward_model", path, device)
        if len(head) != folder.spec.hidden:
            raise UserError(f"{Path(path, RECORD)} belongs to another model. Run rlvr reward-model again.")
        self._scorer = Scorer(folder, model, prompt, torch.tensor(head, device=device))
        weights = digest([content_sha256(folder.path), head, self._threshold])
        self.contract = contract("reward_model", VERSION, stored, weights=weights)

    def fault(self, problem: Problem) -> str | None:
        return self._scorer.fault(problem, self._cap)

    @torch.no_grad()
    def score(self, response: str, problem: Problem) -> Verdict:
        scores = self._scorer.scores(problem, [response])
        if not math.isfinite(reward := scores.item() - self._threshold):
            raise RewardError(f"The reward model's score on {problem.origin} is not finite. Train it at a lower --lr.")
        return Verdict(reward, "preferred" if reward > 0 else "dispreferred", last_box(response), success=reward > 0)


def _read_record(path: str) -> tuple[dict[str, Any], PromptConfig, list[float], float]:
    try:
        record = json.loads(Path(path, RECORD).read_bytes())
        if record["version"] != VERSION:
            raise ValueError(f"it has version {record['version']}, and this rlvr reads {VERSION}")
        examples = tuple(Example(**example) for example in record["prompt"]["examples"])
        prompt = PromptConfig(**{**record["prompt"], "examples": examples})
        return record["prompt"], prompt, list(map(float, record["head"])), float(record["threshold"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"judge.reward_model={path} has no usable {RECORD} ({first_line(error)}). "
            "Give the folder that rlvr reward-model wrote."
        ) from error
