"""What the tasks share whose examples go through the model's chat template."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.errors import UserError
from flaxformer_lite.tasks.facts import Facts, Settings
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.chat import Template, date_of, variable_names, with_date, with_variables
from flaxformer_lite.tokenizing.dropped import Dropped
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.tokenizing.variables import Variables, parse_variables, spelt_variables

SAMPLE = 2000
"""How many examples of each source decide the default variables."""


@dataclasses.dataclass(frozen=True)
class Templated(Task):
    variables: Variables = ()
    allow_dropped: bool = False

    def configured_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer, with this task's variables and date as its template's defaults."""
        return with_date(with_variables(tokenizer, parse_variables(self.variables)))

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template(tokenizer := self.configured_tokenizer(tokenizer), date=date_of(tokenizer))

    def suggest_variables(self, facts: Facts, *, has_reasoning: bool = False) -> Settings:
        """Suggest the variables that all examples give, and switch reasoning on if the data holds any."""
        given = list(map(variables_of, first_examples([x for x in facts.data if x.kind in self.reads])))
        if not (has_reasoning or any(given)) or not (tokenizer := facts.read_tokenizer()):
            return {}
        found = {name: x for name, x in given[0].items() if all(each.get(name) == x for each in given)}
        if has_reasoning and (switch := Template(tokenizer).reasoning_switch):
            found[switch] = True
        read = {name: x for name, x in found.items() if name in variable_names(tokenizer)}
        return {"train.variables": list(spelt_variables(read))}

    def check_dropped(self, dropped: Dropped) -> None:
        if dropped.essential and not self.allow_dropped:
            raise UserError(f"{dropped.refusal} To go on without it, set train.allow_dropped=true.")


def first_examples(datasets: Iterable[Dataset]) -> Iterable[Any]:
    return (example for dataset in datasets for example in itertools.islice(dataset, SAMPLE))


def variables_of(example: Any) -> dict[str, Any]:
    return example.get("variables", {}) if isinstance(example, dict) else {}
