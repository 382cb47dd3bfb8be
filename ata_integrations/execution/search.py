"""`SearchRunner`, which executes the retrieval steps of a plan."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ata_integrations.execution.backend import Backend, Program, gather_programs
from ata_integrations.execution.queries import (
    QueryWriter,
    build_feedback_queries,
    fill_references,
    has_added_word,
)
from ata_integrations.execution.state import ExecutionState
from ata_integrations.planning.plan import Plan
from ata_integrations.protocol.request import Message, Request

MIN_SETTLED_SUPPORT = 0.65
"""Below this probability that its passages answer it, a sub-task is searched again."""
MAX_DECLINED_SUPPORT = 0.4
"""Only below this is `DECLINE_INSTRUCTION` added: it makes a model decline answerable ones too."""
MIN_SUBTASK_SUPPORT = 0.5
"""One of several sub-tasks is seldom compound, so only a no has it searched again."""
MAX_DRAFT_TOKENS = 64
MAX_HOP_TOKENS = 16
DECLINE_INSTRUCTION = "If the passages do not answer this, say so."
HOP_INSTRUCTION = "Answer with only the name, date or number."

type BuildPrompt = Callable[[str, Sequence[str]], Sequence[Message]]


class SearchRunner[P]:
    """Holds the passages of one request, and builds the prompts that contain them.

    ``request`` has the conversation without passages. ``on_update`` receives `get_sources`.
    """

    def __init__(
        self,
        plan: Plan,
        request: Request,
        backend: Backend,
        *,
        retrieve: Callable[[str], Program[Sequence[P]]],
        text_of: Callable[[P], str],
        build_prompt: BuildPrompt,
        on_update: Callable[[tuple[tuple[P, ...], ...]], None],
        can_rewrite: bool = True,
    ) -> None:
        self._plan, self._request, self._can_rewrite = plan, request, can_rewrite
        self._retrieve, self._text_of = retrieve, text_of
        self._build_prompt, self._on_update = build_prompt, on_update
        self.writer = QueryWriter(backend, request)
        self.notes: list[str] = []
        self._hits_by_query: dict[str, Sequence[P]] = {}
        self._shared_hits: list[P] = []
        """The hits for the whole query that no first search found. Every sub-task sees them."""
        self._hits: dict[int, list[P]] = {}
        self._answers: dict[int, str] = {}
        self._findings: dict[int, list[str]] = {}
        """For each decomposed sub-task, its simpler questions with their answers."""
        self._supports: dict[int, float] = {}
        """For each step that its first search did not settle, the probability that it did."""

    def run_searches(self, indices: Collection[int], answers: Mapping[int, str]) -> Program[None]:
        """Search for the steps ``indices``. An answer that one needs from another is drafted."""
        self._answers |= answers
        searches, pending = self._plan.searches, set(indices)
        while ready := sorted(n for n in pending if not pending & {*searches[n].context_indices}):
            pending -= set(ready)
            is_first = not self._hits
            rewritten = yield from gather_programs(map(self._rewrite_question, ready))
            queries = {n: self._get_queries(n, q) for n, q in zip(ready, rewritten, strict=True)}
            whole_query = self._plan.structure.text
            yield from self._fetch_hits([*(q for n in ready for q in queries[n]), whole_query])
            for index in ready:
                yield from self._add_hits(index, queries[index])
            if is_first:
                found = [hit for hits in self._hits.values() for hit in hits]
                self._shared_hits = self._remove_known(self._hits_by_query[whole_query], found)
            yield from gather_programs(map(self._complete_search, ready, rewritten, strict=True))
            self._on_update(self.get_sources())
            needed = {index for n in pending for index in searches[n].dependency_indices}
            yield from gather_programs(map(self._draft_answer, sorted(needed.intersection(ready))))

    def build_request(self, text: str, indices: Sequence[int]) -> Request:
        """Return the request that asks ``text`` over the passages of the steps ``indices``."""
        if any(self._supports.get(index, 1) < MAX_DECLINED_SUPPORT for index in indices):
            text = f"{text}\n{DECLINE_INSTRUCTION}"
        return self._build_request(text, indices)

    def mark_declined(self, state: ExecutionState) -> Program[None]:
        """Set the outcome of each step whose answer says that its passages hold none."""
        steps = [state.steps[index] for index in sorted(self._supports)]
        steps = [step for step in steps if step.outcome == "answered" and step.answer]
        results = yield from gather_programs(self.writer.is_refusal(s.answer or "") for s in steps)
        for step, is_refusal in zip(steps, results, strict=True):
            if is_refusal:
                step.set_outcome("declined", step.answer)

    def get_sources(self) -> tuple[tuple[P, ...], ...]:
        """Return the passages of each step; none for one that has not been searched."""
        sources = {
            index: (*hits, *self._remove_known(self._shared_hits, hits))
            for index, hits in self._hits.items()
        }
        return tuple(sources.get(index, ()) for index in range(len(self._plan.searches)))

    def _rewrite_question(self, index: int) -> Program[str]:
        """Return the step's question in a form that needs no earlier turn."""
        search, messages = self._plan.searches[index], self._request.messages
        history = [m for m in messages[: self._request.user_index] if m.role != "system"]
        turns = [m for m in (*history, *self._get_turns(search.context_indices)) if m.content]
        if not turns or search.is_fallback or not self._can_rewrite:
            return search.question
        if question := (yield from self.writer.rewrite_question(search.question, turns)):
            return question
        last_turns = [] if search.dependency_indices else turns[-2:]
        return "\n".join([*(turn.content for turn in last_turns), search.question])

    def _get_queries(self, index: int, rewritten: str) -> list[str]:
        """The user's wording is searched too, so that a poor rewrite loses nothing."""
        search = self._plan.searches[index]
        answers = list(filter(None, map(self._answers.get, search.dependency_indices)))
        literal = "\n".join([search.question, *answers])
        is_resolved = not answers or has_added_word(rewritten, search.question, literal)
        queries = (
            [rewritten, literal] if is_resolved and rewritten != search.question else [literal]
        )
        return [] if search.is_fallback else [*queries, *search.conditions]

    def _complete_search(self, index: int, question: str) -> Program[None]:
        """Search again, unless the passages so far answer ``question``."""
        search, hits = self._plan.searches[index], self._hits[index]
        support = float(search.is_fallback)
        if (hits or self._shared_hits) and not search.is_fallback:
            request = self._build_request(search.question, [index])
            support = yield from self.writer.estimate_support(request, question)
        if support >= MIN_SETTLED_SUPPORT:
            return
        self._supports[index] = support
        if len(self._plan.searches) > 1 and support >= MIN_SUBTASK_SUPPORT:
            return
        if self._can_rewrite and (hops := (yield from self.writer.decompose_question(question))):
            yield from self._follow_hops(index, hops)
        elif self._can_rewrite and hits:
            feedback_queries = build_feedback_queries(question, self._text_of(hits[0]))
            yield from self._add_hits(index, feedback_queries)
        if not hits:
            self.notes.append(f"No passage was retrieved for {search.question!r}.")

    def _follow_hops(self, index: int, hops: Sequence[str]) -> Program[None]:
        answers, findings = list[str](), list[str]()
        for hop in hops:
            query = fill_references(hop, answers)
            yield from self._add_hits(index, [query])
            request = self._build_request(f"{query} {HOP_INSTRUCTION}", [index])
            answers.append((yield from self.writer.generate_draft(request, MAX_HOP_TOKENS)))
            findings.append(f"{query} {answers[-1]}")
        self._findings[index] = findings
        self.notes.append(f"Decomposed {self._plan.searches[index].question!r}: {findings}.")

    def _add_hits(self, index: int, queries: Sequence[str]) -> Program[None]:
        yield from self._fetch_hits(queries)
        hits = self._hits.setdefault(index, [])
        for query in queries:
            hits += self._remove_known(self._hits_by_query[query], hits)

    def _draft_answer(self, index: int) -> Program[None]:
        request = self._build_request(self._plan.searches[index].question, [index])
        self._answers[index] = yield from self.writer.generate_draft(request, MAX_DRAFT_TOKENS)

    def _fetch_hits(self, queries: Iterable[str]) -> Program[None]:
        new_queries = [
            query for query in dict.fromkeys(queries) if query not in self._hits_by_query
        ]
        results = yield from gather_programs(map(self._retrieve, new_queries))
        self._hits_by_query |= zip(new_queries, results, strict=True)

    def _remove_known(self, hits: Iterable[P], known_hits: Iterable[P]) -> list[P]:
        """Passages are compared by text, since their scores depend on the query."""
        known_texts = set(map(self._text_of, known_hits))
        return [hit for hit in hits if self._text_of(hit) not in known_texts]

    def _build_request(self, text: str, indices: Sequence[int]) -> Request:
        """Passages keep the order in which they were found, so that requests share a prefix."""
        hits = [*self._shared_hits, *(hit for n in indices for hit in self._hits.get(n, ()))]
        findings = [finding for n in indices for finding in self._findings.get(n, ())]
        passages = list(dict.fromkeys([*map(self._text_of, hits), *findings]))
        *opening, last = self._build_prompt(text, passages)
        earlier = {n for index in indices for n in self._plan.searches[index].context_indices}
        turns = self._get_turns(sorted(filter(self._answers.get, earlier.difference(indices))))
        return self._request.model_copy(update={"messages": (*opening, *turns, last)})

    def _get_turns(self, indices: Iterable[int]) -> list[Message]:
        return [
            message
            for index in indices
            for message in (
                Message(role="user", content=self._plan.searches[index].question),
                Message(role="assistant", content=self._answers.get(index, "")),
            )
        ]
