"""The paged KV cache: how large it is, and which request holds which of its blocks."""

import heapq
from dataclasses import dataclass, field

import torch

from rlvr.engine.requests import Request
from rlvr.errors import UserError
from rlvr.models.spec import DecoderSpec, TransformersSpec

BLOCK_SIZE = 16  # tokens
# Beyond these, more rows cost memory and gain no throughput.
MAX_ROWS_CPU, MAX_ROWS_CUDA = 64, 256


@dataclass(frozen=True)
class CacheShape:
    """A batch of rollouts, each at its longest."""

    rows: int
    prompts: int
    prompt_span: int
    suffix_span: int  # all that may follow a prompt: an answer, or an episode
    episodes: bool = False  # whose blocks are kept between turns
    origin: str = field(default="the longest prompt", compare=False)

    @property
    def siblings(self) -> int:
        """How many rows share a prompt."""
        return self.rows // self.prompts

    @property
    def span(self) -> int:
        return self.prompt_span + self.suffix_span

    def blocks(self, rows: int) -> int:
        """The most that the first `rows` take. The block in which a prompt ends is each row's own."""
        shared, rest = (self.prompt_span - 1) // BLOCK_SIZE, min(self.prompt_span, BLOCK_SIZE) - 1
        return -(-rows // self.siblings) * shared + rows * -(-(rest + self.suffix_span) // BLOCK_SIZE)


@dataclass(frozen=True)
class Capacity:
    """What an engine allocates."""

    rows: int  # that decode at once, at most
    span: int  # the most tokens that a request may come to
    blocks: int
    block_size: int = BLOCK_SIZE

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_size


def token_bytes(spec: DecoderSpec | TransformersSpec, dtype: torch.dtype) -> int:
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize


def plan_capacity(wanted: CacheShape, bytes_per_token: int, budget_gib: float, device: torch.device) -> Capacity:
    """As much of `wanted` as the budget holds. The other rows will wait their turn."""
    budget = budget_gib * 2**30 / bytes_per_token
    if budget < wanted.span:
        cap = "env.max_tokens" if wanted.episodes else "rollout.max_new_tokens"
        raise UserError(
            f"rollout.cache_gib={budget_gib:g} cannot hold one rollout of {wanted.origin}: its prompt has "
            f"{wanted.prompt_span} tokens and {cap} allows {wanted.suffix_span} more, which takes "
            f"{wanted.span * bytes_per_token / 2**30:.3g} GiB. Raise rollout.cache_gib, or lower {cap}."
        )
    rows = min(wanted.rows, MAX_ROWS_CPU if device.type == "cpu" else MAX_ROWS_CUDA)
    # Rows end one by one, so the live ones may come from more groups than they would fill.
    spare = min(rows, wanted.prompts - -(-rows // wanted.siblings)) * (wanted.prompt_span // BLOCK_SIZE)
    needed = wanted.blocks(wanted.rows) if wanted.episodes else wanted.blocks(rows) + spare
    return Capacity(rows, wanted.span, int(min(needed, max(budget / BLOCK_SIZE, wanted.blocks(1)))))


def rollouts_held(wanted: CacheShape, capacity: Capacity) -> int:
    """How many decode at once, with none recomputed, if every one is as long as it may be."""
    return max(rows for rows in range(capacity.rows + 1) if wanted.blocks(rows) <= capacity.blocks)


class BlockPool:
    """Counts the holders of each block. A block with several is never written: whoever would write takes a copy."""

    def __init__(self, capacity: Capacity) -> None:
        self.size, self.block_size = capacity.blocks, capacity.block_size
        self.holders = [0] * (capacity.blocks + 1)  # block 0 is nobody's
        self.free = list(range(1, capacity.blocks + 1))  # a heap, so that memory which is not needed is never touched

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def share(self, donor: Request, request: Request, tokens: int) -> None:
        """Give a request with no blocks those that hold the donor's first `tokens`."""
        request.blocks, request.cached = donor.blocks[: self.blocks_for(tokens)], tokens
        for block in request.blocks:
            self.holders[block] += 1

    def trim(self, request: Request, tokens: int) -> None:
        """Keep what it has cached of its first `tokens`, and give up the other blocks."""
        request.cached = min(request.cached, tokens)
        while len(request.blocks) > self.blocks_for(request.cached):
            self._give_up(request.blocks.pop())

    def lacks(self, request: Request, tokens: int) -> int:
        """How many free blocks `grow` would take."""
        return max(0, self.blocks_for(tokens) - len(request.blocks)) + self._must_copy(request)

    def grow(self, request: Request, tokens: int) -> list[tuple[int, int]]:
        """Let it write from what it has cached up to `tokens`. Returns the blocks to copy, as source and target."""
        copies = []
        if self._must_copy(request):
            index = request.cached // self.block_size
            copies.append((request.blocks[index], self._take()))
            self._give_up(request.blocks[index])
            request.blocks[index] = copies[0][1]
        request.blocks += [self._take() for _ in range(self.blocks_for(tokens) - len(request.blocks))]
        return copies

    def _must_copy(self, request: Request) -> bool:
        index = request.cached // self.block_size
        return index < len(request.blocks) and self.holders[request.blocks[index]] > 1

    def _take(self) -> int:
        self.holders[block := heapq.heappop(self.free)] = 1
        return block

    def _give_up(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            heapq.heappush(self.free, block)
