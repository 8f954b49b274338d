"""A plan, loaded onto its device: the policy with its optimiser, the learner, and the workers that sample from it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from rlvr.algo.curriculum import PromptSampler
from rlvr.config.training import CROSS_ENTROPY
from rlvr.engine.backend import Backend
from rlvr.engine.cache import CacheShape
from rlvr.hardware import Determinism, computing_on, release_freed_memory
from rlvr.learner.learner import Learner
from rlvr.learner.optimizer import Optimizer
from rlvr.models.folder import ModelFolder
from rlvr.models.loaded import LoadedModel
from rlvr.models.policies import LoraPolicy, load_policy
from rlvr.models.policy import Policy
from rlvr.monitor.metrics import by_problem, eval_metrics, held_out_loss
from rlvr.plan import Plan
from rlvr.rollout import RolloutWorker, cache_shape, sampling_rule
from rlvr.runs.history import remember
from rlvr.runs.recorder import RunState
from rlvr.types import Group, Prompt, Record


class Runtime:
    def __init__(self, plan: Plan) -> None:
        self.plan, config, supervised = plan, plan.config, plan.command == "sft"
        self.backend = Backend(plan.folder.spec, plan.device, plan.dtype, config.rollout)
        self._rollouts: RolloutWorker | None = None
        policy = self._load(plan.folder)
        optimizer = Optimizer(policy.parameters(), config.optim, plan.ranks)
        if optimizer.has_masters:
            policy.read(optimizer.masters)
        problems = len(plan.targets.train if supervised else plan.data.train)
        prompts = PromptSampler(problems, config.train, config.rollout.group_size, config.seed, config.data.shuffle)
        self.state = RunState(0, policy, optimizer, prompts, plan.ledger())
        if plan.resume and plan.resume.step:
            self.state.restore(plan.resume.checkpoints, plan.resume.step)
            if plan.resume.rows_renumbered:  # the curriculum's tallies would go to the wrong problems
                self.state.prompts = replace(self.state.prompts, tallies={})
        self.learner = Learner(
            policy,
            optimizer,
            CROSS_ENTROPY if supervised else config.loss,
            config.rollout,
            plan.sizes.micro_batch_tokens,
            passes=1 if supervised else config.train.updates_per_batch,
            minibatches=1 if supervised else config.train.minibatches,
            shuffled=config.train.split == "rollouts" and not supervised,
            reference=self._reference(policy),
            loss_function=plan.loss_function,
            ranks=plan.ranks,
            determinism=Determinism(config.deterministic),
        )

    @property
    def rollouts(self) -> RolloutWorker:
        """Of the training problems. It lasts, with its pool and its graphs, until their memory is wanted elsewhere."""
        if not self._rollouts:
            self._rollouts = self.worker(self.plan.step_shape, self.plan.config.rollout.temperature)
        return self._rollouts

    def lend_pool(self) -> None:
        """To the update, where memory is short."""
        if self.plan.sizes.lend:
            self._rollouts = None
            release_freed_memory()

    def evaluate(self) -> Record:
        plan, step = self.plan, self.state.step
        targets, tokens = plan.targets, plan.sizes.micro_batch_tokens
        loss = held_out_loss(self.state.policy, targets.dev, tokens, plan.ranks) if targets.dev else {}
        if targets.unscored:
            return {"step": step, **loss, "problems": len(plan.data.dev)}
        groups = self.sample_held_out(plan.data.dev, plan.data.samples(plan.config.eval.samples))
        return {"step": step, **loss, **eval_metrics(groups), **by_problem(groups)}

    def sample_held_out(self, prompts: Sequence[Prompt], samples: int) -> list[Group]:
        """With the same random numbers at every step, so that differences between steps are the model's."""
        config = self.plan.config
        worker = self.worker(
            cache_shape(config, prompts, self.plan.ranks.most(len(prompts)), samples), config.eval_temperature
        )
        return worker.roll_out(prompts, (config.seed, "eval"), step=self.state.step)[0]

    def worker(self, wanted: CacheShape, temperature: float) -> RolloutWorker:
        """For batches of that shape. It takes the memory of the one pool."""
        plan, self._rollouts = self.plan, None
        if plan.sizes.lend:
            self.state.optimizer.free_gradients()
        room = plan.footprint.capacity(wanted, plan.sizes.cache_gib)
        engine = self.backend.engine(self.state.policy, sampling_rule(plan.config, plan.folder, temperature), room)
        return RolloutWorker(engine, wanted.siblings, plan.folder, plan.reward, plan.config, plan.ranks)

    def _load(self, folder: ModelFolder, frozen: bool = False) -> Policy:
        plan, kernels = self.plan, (self.backend.logprob_kernels, self.backend.layer_kernels)
        return load_policy(folder, plan.device, plan.dtype, *kernels, plan.sizes.recompute, frozen)

    def _reference(self, policy: Policy) -> Policy | None:
        if not (start := self.plan.reference):
            return None
        return policy.as_reference(start.lora) if isinstance(policy, LoraPolicy) else self._load(start, frozen=True)


@contextmanager
def open_runtime(plan: Plan) -> Iterator[Runtime]:
    """A model that the user has loaded shares the policy's weights meanwhile, and keeps them afterwards."""
    with ExitStack() as stack:
        stack.enter_context(computing_on(plan.device))
        model = plan.objects.models.get(plan.config.model.name)
        loaded = stack.enter_context(model.lent()) if isinstance(model, LoadedModel) else None
        runtime = plan.ranks.together(lambda: _ready(plan))
        if loaded:
            state = runtime.state
            stack.callback(lambda: remember(loaded, state.ledger.history(state.step)))
            _share_weights(loaded, runtime, stack)
        yield runtime
        if loaded:
            runtime.lend_pool()
            runtime.state.optimizer.finish()


def _share_weights(loaded: LoadedModel, runtime: Runtime, stack: ExitStack) -> None:
    policy, optimizer = runtime.state.policy, runtime.state.optimizer
    if isinstance(policy, LoraPolicy) and not runtime.plan.folder.general.quantize:  # else its own wait on the CPU
        loaded.share(policy.base.in_transformers(policy.base.parameters()))
    if isinstance(policy, LoraPolicy) and not loaded.has_adapter:
        stack.callback(lambda: loaded.merge(policy.adapter.lora, policy.in_transformers(optimizer.masters)))
        return
    loaded.share(policy.in_transformers(policy.parameters()))
    if loaded.has_adapter or loaded.dtype.itemsize > runtime.plan.dtype.itemsize:  # it has room for the masters' digits
        stack.callback(lambda: loaded.share(policy.in_transformers(optimizer.masters)))


def _ready(plan: Plan) -> Runtime:
    """A cache that does not fit, or a graph that cannot be captured, is found before anything is written."""
    runtime = Runtime(plan)
    if plan.command != "sft":
        _ = runtime.rollouts
    return runtime
