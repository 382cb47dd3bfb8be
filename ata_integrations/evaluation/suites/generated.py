"""The suites that need no data. Each generator returns a case, or `None` if it is ambiguous."""

from dataclasses import replace
from random import Random

from ata_integrations.evaluation.cases import Case, Check, Split
from ata_integrations.evaluation.suites.arithmetic import (
    generate_first_step,
    generate_problems,
    generate_result_condition,
    generate_steps,
    has_unambiguous_answers,
)
from ata_integrations.evaluation.suites.conditions import (
    generate_knowledge_conditions,
    generate_record_conditions,
)
from ata_integrations.evaluation.suites.prompt_builder import (
    Task,
    TaskGroup,
    build_case,
    collect_tasks,
)
from ata_integrations.evaluation.suites.records import generate_lookup_chain, generate_record
from ata_integrations.evaluation.suites.wordings import BRANCH, CHAIN, NESTED, PARALLEL

_FORMATS: dict[Split, tuple[tuple[str, str, dict[str, object]], ...]] = {
    "tune": (
        ("Reply with a single JSON object.", "detectable_format:json_format", {}),
        ("Answer in one sentence.", "whole:one_sentence", {}),
        ('Begin your reply with "Summary:".', "whole:starts_with", {"words": "Summary:"}),
        ("Write one paragraph, not a list.", "whole:no_list", {}),
    ),
    "test": (
        ("Output only valid JSON.", "detectable_format:json_format", {}),
        ("Put everything on one line, separated by semicolons.", "whole:one_line", {}),
        ("Present the answers as a Markdown table.", "whole:table", {}),
        ("No bullet points or numbering, please: just running text.", "whole:no_list", {}),
        (
            "Keep the whole reply under 20 words.",
            "length_constraints:number_words",
            {"relation": "less than", "num_words": 20},
        ),
        ('Sign off with "Best wishes".', "keywords:existence", {"keywords": ["Best wishes"]}),
    ),
}
_FALLBACK_INSTRUCTIONS: dict[Split, tuple[str, ...]] = {
    "tune": (
        'If the text does not give an answer, say "not stated".',
        "If you cannot tell from the passage, say so.",
    ),
    "test": (
        'Where the information is missing, write "unknown".',
        "Use only the text. If it does not say, reply that it is not mentioned.",
        'If the answer is there, give it; otherwise say "I don\'t know".',
    ),
}


def generate_maths(random: Random, split: Split, size: int) -> Case | None:
    """Independent word problems."""
    tasks = tuple(generate_problems(random, split, size))
    group = TaskGroup("parallel", tasks, random.choice(PARALLEL[split]))
    return _build_numeric_case(group, random, split)


def generate_questions(random: Random, split: Split, size: int) -> Case:
    """Independent questions on one short passage."""
    record = generate_record(random)
    tasks = tuple(fact.build_task() for fact in record.facts[:size])
    group = TaskGroup("parallel", tasks, random.choice(PARALLEL[split]))
    return build_case(group, random, split, record.text)


def generate_chain(random: Random, split: Split, size: int) -> Case | None:
    """Arithmetic steps or lookups, each of which depends on the previous one."""
    wording = random.choice(CHAIN[split])
    if size <= 4 and random.random() < 0.25:
        context, tasks = generate_lookup_chain(random, size)
        return build_case(TaskGroup("chain", tuple(tasks), wording), random, split, context)
    first = generate_first_step(random, split)
    steps = generate_steps(random, split, int(first.answer), size - 1, is_chained=True)
    return _build_numeric_case(TaskGroup("chain", (first, *steps), wording), random, split)


def generate_branch(random: Random, split: Split, size: int) -> Case | None:
    """`size` arms, of which a passage or common knowledge selects one."""
    wording, selected_arm = random.choice(BRANCH[split]), random.randrange(size)
    if random.random() < 0.2:
        arms = tuple(generate_problems(random, split, size))
        conditions = generate_knowledge_conditions(random, split, size, selected_arm)
        group = TaskGroup("branch", arms, wording, conditions, selected_arm)
        return _build_numeric_case(group, random, split)
    record, is_imperative = generate_record(random), random.random() < 0.6
    arms = tuple(fact.build_task(is_imperative=is_imperative) for fact in record.facts[:size])
    conditions = generate_record_conditions(random, split, record, size, selected_arm)
    group = TaskGroup("branch", arms, wording, conditions, selected_arm)
    return build_case(group, random, split, record.text)


def generate_chain_branch(random: Random, split: Split, size: int) -> Case | None:
    """A chain that ends in a branch on the previous result."""
    if size == 3 and random.random() < 0.5:
        return _generate_lookup_branch(random, split)
    first = generate_first_step(random, split)
    steps = [first, *generate_steps(random, split, int(first.answer), size - 3, is_chained=True)]
    value, selected_arm = int(steps[-1].answer), random.randrange(2)
    arms = tuple(generate_steps(random, split, value, 2, is_chained=False))
    condition = generate_result_condition(random, split, value, is_true=selected_arm == 0)
    wording = random.choice(NESTED["branch"][split])
    branch = TaskGroup("branch", arms, wording, (condition,), selected_arm)
    group = TaskGroup("chain", (*steps, branch), random.choice(CHAIN[split]))
    return _build_numeric_case(group, random, split)


def generate_chain_parallel(random: Random, split: Split, size: int) -> Case | None:
    """Two problems followed by their sum, or two independent chains."""
    first, second = generate_problems(random, split, 2)
    if size == 4:
        chains = tuple(
            TaskGroup(
                "chain",
                (task, *generate_steps(random, split, int(task.answer), 1, is_chained=True)),
                random.choice(NESTED["chain"][split]),
            )
            for task in (first, second)
        )
        group = TaskGroup("parallel", chains, random.choice(PARALLEL[split]))
        return _build_numeric_case(group, random, split)
    pair = TaskGroup("parallel", (first, second), random.choice(NESTED["parallel"][split]))
    total = int(first.answer) + int(second.answer)
    text = {"tune": "add the two answers together.", "test": "give the sum of both results."}[split]
    ideal = f"Together that is {first.answer} + {second.answer} = {total}."
    sum_task = Task(text, str(total), "number", 90, "+ add sum together", ideal, is_imperative=True)
    group = TaskGroup("chain", (pair, sum_task), random.choice(CHAIN[split]))
    return _build_numeric_case(group, random, split)


def generate_branch_parallel(random: Random, split: Split, size: int) -> Case:
    """A branch with two questions in one arm or in both."""
    record, selected_arm = generate_record(random), random.randrange(2)
    tasks = [fact.build_task() for fact in record.facts]
    wording = random.choice(NESTED["parallel"][split])
    pairs = [TaskGroup("parallel", tuple(tasks[start : start + 2]), wording) for start in (0, 2)]
    arms = (pairs[0], pairs[1] if size == 4 else tasks[2])
    conditions = generate_record_conditions(random, split, record, 2, selected_arm)
    group = TaskGroup("branch", arms, random.choice(BRANCH[split]), conditions, selected_arm)
    return build_case(group, random, split, record.text)


def generate_formats(random: Random, split: Split, size: int) -> Case:
    """Questions with a global format constraint. Only the format is scored."""
    record = generate_record(random)
    constraint, rule, arguments = random.choice(_FORMATS[split])
    tasks = tuple(fact.build_task() for fact in record.facts[:size])
    group = TaskGroup("parallel", tasks, random.choice(PARALLEL[split]))
    case = build_case(group, random, split, record.text, constraint)
    check = Check(kind="rule", task=rule, arguments=arguments)
    return case.model_copy(update={"checks": (check,), "structure": None, "ideal": ()})


def generate_unanswerable(random: Random, split: Split, size: int) -> Case:
    """Questions, one of which the passage does not answer. Only its refusal is scored."""
    record = generate_record(random)
    missing = random.choice([f for f in record.facts if not record.text.startswith(f.sentence)])
    present = [fact for fact in record.facts if fact is not missing][: size - 1]
    tasks = [replace(fact.build_task(), kind="unscored") for fact in present]
    tasks.insert(random.randrange(size), replace(missing.build_task(), kind="refusal", answer=""))
    context = record.text.replace(f" {missing.sentence}", "")
    group = TaskGroup("parallel", tuple(tasks), random.choice(PARALLEL[split]))
    case = build_case(group, random, split, context, random.choice(_FALLBACK_INSTRUCTIONS[split]))
    return case.model_copy(update={"ideal": ()})


def _generate_lookup_branch(random: Random, split: Split) -> Case:
    record, selected_arm = generate_record(random), random.randrange(2)
    lookup, *facts = sorted(record.facts, key=lambda fact: fact.value.isdigit())
    subject = {"tune": "the answer", "test": random.choice(("that", "what you found"))}[split]
    condition = f"{subject} is {lookup.distractors[0] if selected_arm else lookup.value}"
    arms = tuple(fact.build_task(is_imperative=True) for fact in facts[:2])
    branch = TaskGroup("branch", arms, NESTED["branch"][split][0], (condition,), selected_arm)
    steps = (lookup.build_task(is_imperative=True), branch)
    group = TaskGroup("chain", steps, random.choice(CHAIN[split]))
    return build_case(group, random, split, record.text)


def _build_numeric_case(group: TaskGroup, random: Random, split: Split) -> Case | None:
    case = build_case(group, random, split)
    return case if has_unambiguous_answers(collect_tasks(group), case.prompt) else None
