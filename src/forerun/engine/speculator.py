"""Runs the drafters for each round, as far as the policy says, and reports back to it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from forerun.backends.interface import ModelInfo
from forerun.drafters.interface import Ask, Proposer
from forerun.engine.draft import Candidate, Draft
from forerun.engine.job import Job
from forerun.engine.policy import Plan, Policy
from forerun.engine.settings import MAX_GAMMA

_log = logging.getLogger("forerun")
_WIDTH = 3
_READ_WITH_STEP = 16  # more unread tokens than this get passes of their own

Round = dict[Job, Draft]


class Speculator:
    def __init__(self, target: ModelInfo, drafters: Sequence[Proposer]) -> None:
        self.policy = Policy()
        self.drafters = list(drafters)  # those that have not failed
        self._trees = target.trees
        for drafter in drafters:
            if drafter.model:
                share = drafter.model.info.weight_bytes / max(1, target.weight_bytes)
                self.policy.expect(drafter.name, share)

    def open(self, job: Job) -> None:
        for drafter in self._drafters(job):
            with self._guarded(drafter):
                cache = job.cache if drafter.borrows_cache else job.draft_caches.get(drafter)
                drafter.open(job.context, cache)

    def close(self, job: Job) -> None:
        for drafter in self._drafters(job):
            with self._guarded(drafter):
                drafter.close(job.context)
        if job.finished:
            self.policy.observe_reply(job.written)

    def read_prompt(self, job: Job, requests: int) -> None:
        """Let the drafters that will be used read as much of the prompt as the target has."""
        drafters = [d for d in self._drafters(job) if d.serves(job.context)]
        model, plan = self._best_model([d for d in drafters if d.model], requests)
        for drafter in drafters:
            wanted = drafter is model and (job.gamma or self._repays(model, plan, job, requests))
            if job.room > 2 and (wanted or not drafter.model):
                with self._guarded(drafter):
                    self._read(drafter, job, len(job.cache))

    def draft(self, jobs: Sequence[Job], rows: int) -> Round:
        """Drafts for the requests that are decoding. `rows` is what the pass holds without them."""
        start, policy = perf_counter(), self.policy
        drafts = {job: self._empty_draft(job) for job in jobs}
        rests = bool(jobs) and policy.rests()
        active = {job: d for job, d in drafts.items() if d.depth and (d.fixed or not rests)}
        if not active or not self.drafters:
            return drafts
        models = [d for d in self.drafters if d.model and _served(d, active)]
        model, plan = self._best_model(models, len(jobs))

        for drafter in [d for d in self.drafters if not d.model]:
            if served := _served(drafter, active):
                asks = policy.worth_asking(drafter.name, len(served), plan.rate)
                if not (asks or policy.probes(drafter.name, len(jobs), 0)):
                    served = {job: draft for job, draft in served.items() if draft.fixed}
                self._ask(drafter, {job: [draft.root] for job, draft in served.items()}, drafts)
        used = model is not None and self._grow(
            model, plan, _served(model, active), rows, len(jobs)
        )
        if not used:
            self._probe(models, active, len(jobs))

        for draft in active.values():
            if draft.fixed:
                for node in self._likeliest(draft)[: draft.fixed + 1 - draft.num_offered]:
                    draft.offer(node)
                rows += draft.num_offered - 1
        spent = perf_counter() - start
        if free := [draft for draft in active.values() if not draft.fixed]:
            policy.offer(free, rows, spent, plan.rate, trees=self._trees)
        for job in active:
            job.tally.draft_s += perf_counter() - start
        return drafts

    def observe(self, job: Job, draft: Draft, emitted: Sequence[int]) -> None:
        self.policy.observe_tokens(draft, emitted)
        for drafter in self._drafters(job):
            with self._guarded(drafter):
                drafter.observe(job.context)

    def _empty_draft(self, job: Job) -> Draft:
        depth = min(MAX_GAMMA if job.gamma is None else job.gamma, job.room - 1)
        return Draft(job.context, depth, job.gamma, self.policy.guesses)

    def _best_model(self, models: list[Proposer], requests: int) -> tuple[Proposer | None, Plan]:
        """One draft model works in a round, since a position takes only one drawn guess."""
        plans = [(model, self.policy.plan(model.name, requests)) for model in models]
        return max(plans, key=lambda pair: pair[1], default=(None, self.policy.plain(requests)))

    def _repays(self, model: Proposer, plan: Plan, job: Job, requests: int) -> bool:
        unread = 0 if model.borrows_cache else model.unread(job.context)
        return self.policy.worth_reading(
            model.name, plan, requests, unread=unread, written=job.written, room=job.room - 1
        )

    def _grow(self, model: Proposer, plan: Plan, drafts: Round, rows: int, requests: int) -> bool:
        """Step the draft model for as long as a fixed length or the policy wants it."""
        assert model.model
        trees = self._trees and model.model.info.trees
        alpha = self.policy.acceptance(model.name)
        fixed: Round = {}
        free: Round = {}
        for job, draft in drafts.items():
            if not (draft.fixed or self._repays(model, plan, job, requests)):
                continue
            if draft.fixed or not trees:  # one chain: the model's, unless there is a better one
                kept = (
                    sum(alpha**n for n in range(1, draft.depth + 1)) if draft.fixed else plan.kept
                )
                if sum(node.reach for node in draft.best_chain()) > kept:
                    continue
                draft.clear()
            (fixed if draft.fixed else free)[job] = draft

        def frontier() -> dict[Job, list[Candidate]]:
            nodes = {
                job: [tip]
                for job, draft in fixed.items()
                if not (tip := draft.nodes[-1]).asked and len(tip.path) < draft.depth
            }
            if free:
                chosen = self.policy.frontier(
                    model.name, list(free.values()), rows, plan.rate, trees=trees
                )
                nodes |= {job: some for job, some in zip(free, chosen, strict=True) if some}
            return nodes

        return self._steps(model, frontier, drafts) > 0

    def _probe(self, models: list[Proposer], active: Round, requests: int) -> None:
        """One step of an idle draft model, for the request that it has least to catch up with."""
        for model in models:
            idle = [job for job, draft in _served(model, active).items() if not draft.fixed]
            if model not in self.drafters or not idle:
                continue
            job = min(idle, key=lambda job: model.unread(job.context))
            if self.policy.probes(model.name, requests, model.unread(job.context)):
                self._steps(model, iter([{job: [active[job].root]}, {}]).__next__, active)
                return

    def _steps(
        self, model: Proposer, frontier: Callable[[], dict[Job, list[Candidate]]], drafts: Round
    ) -> int:
        steps = 0
        while model in self.drafters and (nodes := frontier()):
            self._ask(model, nodes, drafts)
            steps += 1
        if model.borrows_cache and steps:
            for job in drafts:
                job.cache.commit([])
        return steps

    def _ask(self, drafter: Proposer, nodes: dict[Job, list[Candidate]], drafts: Round) -> None:
        if not nodes:
            return
        with self._guarded(drafter):
            asks, rows = [], 0
            for job, some in nodes.items():
                draft = drafts[job]
                if some[0] is draft.root and drafter.unread(job.context) > _READ_WITH_STEP:
                    self._read(drafter, job, len(job.context.tokens) - 1)
                rows += len(some)
                if drafter.model:
                    rows += drafter.unread(job.context) * (some[0] is draft.root)
                    job.tally.draft_steps += 1
                wide = self._trees and not (draft.fixed and drafter.model)
                asks.append(Ask(job.context, some, draft.depth, _WIDTH if wide else 1))
            start = perf_counter()
            answers = drafter.propose(asks)
            for (job, some), answer in zip(nodes.items(), answers, strict=True):
                for node, guesses in zip(some, answer, strict=True):
                    drafts[job].add(node, guesses, drafter.name)
                drafts[job].weigh()
            self.policy.observe_step(drafter.name, rows, perf_counter() - start)

    def _read(self, drafter: Proposer, job: Job, length: int) -> None:
        start, before = perf_counter(), drafter.unread(job.context)
        drafter.read(job.context, length)
        if drafter.model and (rows := before - drafter.unread(job.context)):
            self.policy.observe_step(drafter.name, rows, perf_counter() - start)

    def _likeliest(self, draft: Draft) -> list[Candidate]:
        nodes = draft.nodes if self._trees else draft.best_chain()
        return sorted((node for node in nodes if not node.offered), key=lambda node: -node.reach)

    def _drafters(self, job: Job) -> list[Proposer]:
        return [] if job.gamma == 0 else list(self.drafters)

    @contextmanager
    def _guarded(self, drafter: Proposer) -> Iterator[None]:
        """No reply depends on a drafter, so none fails with it."""
        try:
            yield
        except (Exception, SystemExit) as error:
            _log.warning(f"The drafter {drafter.name} failed and is dropped: {error!r:.200}")
            self.drafters.remove(drafter)


def _served(drafter: Proposer, drafts: Round) -> Round:
    return {job: draft for job, draft in drafts.items() if drafter.serves(job.context)}
